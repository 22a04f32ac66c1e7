"""Reading MGF files, through pyteomics."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from lit_optim.errors import InputError, import_extra, require
from lit_optim.models.peptide.spectra import MAX_RAW_PEAKS, RawSpectrum


class _Lines:
    """A file's lines in the strict form that pyteomics reads, which drops what it doesn't know."""

    def __init__(self, file: TextIO) -> None:
        self.number = 0
        self.text = ""
        self._lines = self._tidy(file)

    def __iter__(self) -> Iterator[str]:
        return self._lines

    def _tidy(self, file: TextIO) -> Iterator[str]:
        begun, inside, default_charge = 0, False, ""
        for self.number, self.text in enumerate(file, 1):
            if inside and self.text[0].isdigit():
                if self.number - begun > MAX_RAW_PEAKS:
                    raise ValueError(f"a spectrum may have up to {MAX_RAW_PEAKS:,} peaks")
                yield self.text
                continue
            # A byte-order mark can open any line of files that were joined.
            key, equals, value = self.text.lstrip("\ufeff").partition("=")
            key, value = " ".join(key.upper().split()), value.strip()
            if key == "BEGIN IONS":
                require(not inside, "the previous spectrum has no END IONS")
                begun, inside = self.number, True
                yield from (key, default_charge)
            elif key == "END IONS":
                require(inside, "this spectrum has no BEGIN IONS")
                inside = False
                yield key
            elif not inside:
                truncated = begun and key and not self.text.endswith("\n") and key in "BEGIN IONS"
                require(not truncated, "the file is truncated")
                if key == "CHARGE" and value and not begun:
                    default_charge = f"CHARGE={value}"
            elif not equals:
                yield key
            elif value and key in ("PEPMASS", "CHARGE", "SEQ"):
                yield f"{key}={value}"
            elif key == "RTINSECONDS" and (time := re.fullmatch(r"(\d+\.?\d*)(-.*)?", value)):
                yield f"{key}={time[1]}"  # of a range, the start
        require(not inside, "the file is truncated: its last spectrum has no END IONS")


def read_mgf(path: str) -> Iterator[RawSpectrum]:
    """Every spectrum, in file order."""
    mgf = import_extra("pyteomics.mgf", "peptide")
    errors = (ValueError, import_extra("pyteomics.auxiliary", "peptide").PyteomicsError)
    position = 0
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        lines = _Lines(file)
        try:
            for entry in mgf.MGF(lines, use_header=False, convert_arrays=1, read_charges=False):
                mz, intensity, params = (
                    entry["m/z array"],
                    entry["intensity array"],
                    entry["params"],
                )
                bad = ~(np.isfinite(mz) & np.isfinite(intensity) & (intensity >= 0))
                if bad.any():
                    raise ValueError(f"the peak at {mz[bad][0]} needs an intensity of 0 or more")
                charges = [int(charge) for charge in params.get("charge", [])]
                precursor_mz = params.get("pepmass", [None])[0]
                seconds = float(params["rtinseconds"]) if "rtinseconds" in params else None
                facts = (precursor_mz, charges, params.get("seq"), f"index={position}", seconds)
                yield RawSpectrum(position, mz, intensity, *facts)
                position += 1
        except errors as error:
            cause = str(getattr(error, "message", error))
            if cause.startswith("Error when parsing"):
                cause = f"cannot read {lines.text.strip()[:80]!r} as m/z and intensity"
            if "," in cause:
                cause += ". Write decimals with a point, and put a space or a tab between numbers"
            raise InputError(
                f"{path}, spectrum {position}, by line {lines.number}: {cause}."
            ) from error
    require(
        position > 0,
        f"{path} has no BEGIN IONS line. It must be an MGF file in UTF-8, or be named .mzML.",
    )
