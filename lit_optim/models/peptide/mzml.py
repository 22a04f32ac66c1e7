"""Reading mzML files, through pyteomics."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lit_optim.errors import InputError, import_extra, require
from lit_optim.models.peptide.spectra import MAX_RAW_PEAKS, RawSpectrum

THERMO_ID = "controllerType=0 controllerNumber=1 "  # and then scan=N
MINUTES = ("minute", "UO:0000031")


class _AnyTerm:
    """Stands in for the PSI-MS vocabulary, which pyteomics would download for each file."""

    def __getitem__(self, accession: str) -> SimpleNamespace:
        return SimpleNamespace(name=accession, relationship=())


def read_mzml(path: str) -> Iterator[RawSpectrum]:
    """Every scan, in file order."""
    import_extra("psims", "peptide")
    mzml = import_extra("pyteomics.mzml", "peptide")
    errors = (import_extra("pyteomics.auxiliary", "peptide").PyteomicsError, zlib.error)
    position = 0
    with Path(path).open("rb") as file:
        try:
            for scan in mzml.MzML(file, use_index=False, decode_binary=False, cv=_AnyTerm()):
                yield _spectrum(position, scan)
                position += 1
        except (SyntaxError, ValueError, KeyError, *errors) as error:  # lxml raises the first
            raise InputError(
                f"{path}, spectrum {position}: cannot read it as mzML: {error}."
            ) from error
    require(position > 0, f"{path} has no spectrum. It must be an mzML file.")


def _spectrum(position: int, scan: dict[str, Any]) -> RawSpectrum:
    reference = " ".join(scan["id"].split()).removeprefix(THERMO_ID)
    unusable = None
    if scan.get("ms level", 2 if "precursorList" in scan else 0) != 2:
        unusable = "that are not MS2 scans"
    elif "profile spectrum" in scan:
        unusable = "in profile mode (centroid them first)"
    mz = intensity = np.zeros(0)
    if not unusable and scan.get("defaultArrayLength"):
        require(scan["defaultArrayLength"] <= MAX_RAW_PEAKS, f"it has over {MAX_RAW_PEAKS:,} peaks")
        mz, intensity = (scan[f"{name} array"].decode() for name in ("m/z", "intensity"))
        require(len(mz) == len(intensity), "its two arrays differ in length")

    ion = _first(_first(scan, "precursor"), "selectedIon")
    stated = np.ravel(ion.get("charge state", ion.get("possible charge state", [])))
    start = _first(scan, "scan").get("scan start time")
    seconds = start and float(start) * (60 if start.unit_info in MINUTES else 1)
    precursor_mz = float(ion["selected ion m/z"]) if "selected ion m/z" in ion else None
    charges = [int(charge) for charge in stated]
    return RawSpectrum(
        position, mz, intensity, precursor_mz, charges, None, reference, seconds, unusable
    )


def _first(parent: dict[str, Any], name: str) -> dict[str, Any]:
    return (parent.get(f"{name}List", {}).get(name) or [{}])[0]
