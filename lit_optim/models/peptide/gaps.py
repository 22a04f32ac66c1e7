"""Mass-gap features: the arithmetic of sequencing, done for the network instead of learned."""

import torch
from torch import Tensor

from lit_optim.models.peptide.residues import PROTON, WATER
from lit_optim.models.peptide.spectra import Spectra

# Closeness falls to 1/e at this distance. K and Q, the nearest two residues, differ by 0.036 Da.
GAP_SCALE_DA = 0.02
POSITION_HARMONICS = 8
FAR_DA = 1e5


def distance_to_nearest(queries: Tensor, points: Tensor) -> Tensor:
    """For `(batch, n)` queries, the distance to the nearest of their row's `(batch, m)` points."""
    points = points.sort(1).values
    above = torch.searchsorted(points, queries.contiguous()).clamp(max=points.shape[1] - 1)
    below = (above - 1).clamp(min=0)
    return torch.minimum(
        (points.gather(1, above) - queries).abs(), (points.gather(1, below) - queries).abs()
    )


def gap_feature_count(residues: int) -> int:
    return 1 + 2 * POSITION_HARMONICS + 4 * residues


def gap_features(spectra: Spectra, residue_masses: Tensor) -> Tensor:
    """`(batch, peaks, features)`, reading each peak as a b ion and as a y ion.

    Either reading places a cleavage at some prefix mass. The features are whether the peak's
    complement is present; where in the peptide each cleavage lies; and for each residue, how
    closely another cleavage or an end of the peptide lies one residue above and below it.
    """
    mass = spectra.precursor_mass[:, None]
    as_b = spectra.mz - PROTON
    prefix = torch.stack([as_b, mass - as_b], -1)  # (batch, peaks, 2)
    seen = prefix.where(spectra.mask[..., None], FAR_DA)
    cleavages = torch.cat([seen.flatten(1), torch.zeros_like(mass), mass - WATER], 1)

    steps = torch.stack([residue_masses, -residue_masses], -1)  # (residues, 2)
    neighbours = prefix[:, :, None, :, None] + steps[:, None, :]
    gaps = distance_to_nearest(neighbours.flatten(1), cleavages).view(*as_b.shape, -1)
    complement = distance_to_nearest(prefix[..., 1], seen[..., 0])[..., None]

    harmonics = torch.arange(1, POSITION_HARMONICS + 1, device=mass.device)
    position = (torch.pi * (prefix / (mass - WATER)[..., None])[..., None] * harmonics).cos()
    return torch.cat([_closeness(complement), position.flatten(2), _closeness(gaps)], -1)


def _closeness(distance: Tensor) -> Tensor:
    # The clamp keeps results out of the denormal range, where a CPU is many times slower.
    return (-(distance / GAP_SCALE_DA).clamp(max=20)).exp()
