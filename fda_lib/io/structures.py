"""Anatomical structure names, as Connectome Workbench defines them."""

import re
from pathlib import Path
from typing import Any

from nibabel.cifti2 import CIFTI_BRAIN_STRUCTURES

# Workbench 2 added these structures, which HippUnfold writes and nibabel 5.5 rejects.
CIFTI_BRAIN_STRUCTURES.add_codes(
    (
        f"HIPPOCAMPUS_DENTATE_{side.upper()}",
        f"CIFTI_STRUCTURE_HIPPOCAMPUS_DENTATE_{side.upper()}",
        f"HippocampusDentate{side}",
    )
    for side in ("Left", "Right")
)
GIFTI_KEY = "AnatomicalStructurePrimary"
# ENIGMA-Shape names its files by FreeSurfer's label numbers.
FILE_NAME_PATTERNS = {
    "thalamus": r"_(10|49)\.raw",
    "caudate": r"_(11|50)\.raw",
    "putamen": r"_(12|51)\.raw",
    "pallidum": r"_(13|52)\.raw",
    "hippocampus": r"_(17|53)\.raw|_label-(hipp|dentate)_",
    "amygdala": r"_(18|54)\.raw",
    "accumbens": r"_(26|58)\.raw",
}


def split_structure(name: str) -> tuple[str, str]:
    """Split ``CortexLeft`` or its CIFTI name into ``("cortex", "left")``. Unknown is ``""``."""
    if name not in CIFTI_BRAIN_STRUCTURES:
        return "", ""
    full_name = CIFTI_BRAIN_STRUCTURES.name[name].lower()
    structure, _, side = full_name.rpartition("_")
    return (structure, side) if side in ("left", "right") else (full_name, "")


def format_gifti_structure(structure: str, hemisphere: str) -> str:
    """Join ``"cortex"`` and ``"left"`` into ``CortexLeft``."""
    for name in (f"{structure}_{hemisphere}".upper(), structure.upper(), structure):
        if name in CIFTI_BRAIN_STRUCTURES:
            return str(CIFTI_BRAIN_STRUCTURES.guiname[name])
    raise ValueError(
        "structure must be a Workbench structure, such as 'cortex' or 'thalamus_left', with a side "
        f"if the result has no hemisphere coordinate, not {structure!r}."
    )


def detect_structure(path: Path, gifti_image: Any = None) -> tuple[str, str]:
    """The structure and hemisphere in a GIFTI file's metadata, or the structure in a file name."""
    for element in [gifti_image, *gifti_image.darrays] if gifti_image is not None else []:
        structure, hemisphere = split_structure(element.meta.get(GIFTI_KEY, ""))
        if structure not in ("", "other", "invalid"):
            return structure, hemisphere
    names = (name for name, regex in FILE_NAME_PATTERNS.items() if re.search(regex, path.name))
    return next(names, ""), ""
