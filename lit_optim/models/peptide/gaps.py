"""Mass-gap features: the arithmetic of sequencing, done for the network instead of learned."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.peptide.residues import PROTON, WATER
from lit_optim.models.peptide.spectra import Spectra

# Closeness falls to 1/e at this distance. K and Q, the nearest two residues, differ by 0.036 Da.
GAP_SCALE_DA = 0.02
# At charge 2, both ions of a cleavage this near the middle are removed along with the precursor.
BLIND_DA = 2.0
BLIND_CANDIDATES = 8
INFERRED_INTENSITY = 1e-3
POSITION_HARMONICS = 4
LADDER_RUNGS = 12
FAR_DA = 1e5


def nearest(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """For `(batch, n)` queries, the distance to and index of the nearest of `(batch, m)` points."""
    points, order = points.sort(1)
    place = torch.searchsorted((points[:, 1:] + points[:, :-1]) / 2, queries.contiguous())
    return (points.gather(1, place) - queries).abs(), order.gather(1, place)


def _cleavages(spectra: Spectra) -> tuple[Tensor, Tensor]:
    """Prefix masses `(batch, 2 * peaks)`, as b then as y ions; and again with padding far off."""
    as_b = spectra.mz - PROTON
    prefix = torch.cat([as_b, spectra.precursor_mass[:, None] - as_b], 1)
    return prefix, prefix.where(spectra.mask.repeat(1, 2), FAR_DA)


def with_hidden_peak(spectra: Spectra, residue_masses: Tensor) -> Spectra:
    """Append the peak that the precursor's window hid, where a residue joins it on both sides."""
    mass = spectra.precursor_mass[:, None]
    landings = (_cleavages(spectra)[1][..., None] + residue_masses).flatten(1)
    offset, index = (
        (landings - mass / 2).abs().topk(min(BLIND_CANDIDATES, landings.shape[1]), largest=False)
    )
    candidates = landings.gather(1, index)
    # The cleavages are symmetric, so being reached from above is the mirror image's being reached.
    distance, _ = nearest(mass - candidates, candidates)
    distance = distance + 1e-6 * (candidates > mass / 2)  # the two tie, and sorts differ on ties
    distance, best = distance.where(offset <= BLIND_DA, FAR_DA).min(1, keepdim=True)
    found = (distance <= GAP_SCALE_DA) & (spectra.charge[:, None] == 2)
    return spectra._replace(
        mz=torch.cat([spectra.mz, (candidates.gather(1, best) + PROTON) * found], 1),
        intensity=torch.cat([spectra.intensity, INFERRED_INTENSITY * found], 1),
        mask=torch.cat([spectra.mask, found], 1),
    )


def gap_feature_count(residues: int) -> int:
    return 1 + 2 * POSITION_HARMONICS + 4 * LADDER_RUNGS + 4 * residues


def gap_features(spectra: Spectra, residue_masses: Tensor) -> Tensor:
    """`(batch, peaks, features)`, reading each peak as a b ion and as a y ion.

    Either reading places a cleavage at some prefix mass. The features are: whether the peak's
    complement is present; where in the peptide each cleavage lies; whether a ladder of k residues
    joins it to either end; and for each residue, how closely another cleavage or an end lies one
    residue below and above it. Residues come last, so a longer table only appends features.
    """
    batch, peaks = spectra.mz.shape
    mass = spectra.precursor_mass[:, None]
    prefix, seen = _cleavages(spectra)
    cleavages = torch.cat([seen, torch.zeros_like(mass), mass - WATER], 1)

    steps = torch.stack([-residue_masses, residue_masses])  # (down or up, residues)
    landing = (prefix[:, None, None] + steps[..., None]).flatten(1)
    distance, target = nearest(landing, cleavages)
    links = _closeness(distance)
    gaps = links.view(batch, 2, -1, 2 * peaks).transpose(1, 2)

    # Going down, a ladder ends at the N-terminus, and going up at the C-terminus.
    links, target = links.view(batch, 2, -1), target.view(batch, 2, -1)
    reached = F.pad(torch.eye(2, device=mass.device), (2 * peaks, 0)).expand(batch, -1, -1)
    rungs = []
    for _ in range(LADDER_RUNGS):
        rung = reached.gather(2, target).minimum(links).view(batch, 2, -1, 2 * peaks).amax(2)
        rungs.append(rung)
        reached = F.pad(rung, (0, 2))

    complement = _closeness(nearest(prefix[:, peaks:], seen[:, :peaks])[0])
    harmonics = torch.arange(1, POSITION_HARMONICS + 1, device=mass.device)[:, None]
    position = (torch.pi * harmonics * (prefix / (mass - WATER))[:, None]).cos()
    groups = (complement, position, torch.stack(rungs, 1), gaps)
    return torch.cat([group.reshape(batch, -1, peaks) for group in groups], 1).mT


def _closeness(distance: Tensor) -> Tensor:
    # The clamp keeps results out of the denormal range, where a CPU is many times slower.
    return (-(distance / GAP_SCALE_DA).clamp(max=20)).exp()
