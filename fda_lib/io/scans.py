"""Subject, session and scan labels, formed identically by every reader."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fda_lib.core.validation import format_labels

BIDS_LABEL = r"(?:[^\W_]|\+)+"
BIDS_SCAN = re.compile(rf"(?P<subject>.+?)_ses-(?P<session>{BIDS_LABEL})(?:[_.].*)?")
FREESURFER_SCAN = re.compile(r"(?P<session>.+)\.long\.(?P<subject>.+)")
NO_SESSION = "unknown"  # pyAFQ's placeholder


class RowLabels(NamedTuple):
    """The first dimension of a response, ``subject`` or ``scan``, and its coordinates."""

    dim: str
    coords: dict[str, Any]


def split_scan_id(label: str) -> tuple[str, str]:
    """The subject and session in ``sub-01_ses-2`` or ``<timepoint>.long.<base>``."""
    match = BIDS_SCAN.fullmatch(label) or FREESURFER_SCAN.fullmatch(label)
    return (match["subject"], match["session"]) if match else (label, "")


def normalize_session(subject: str, session: str) -> str:
    """Remove ``ses-``, and the subject ID that a FreeSurfer time point's name starts with."""
    session = split_scan_id(session)[1] or session.removeprefix(f"{subject}_")
    return "" if session == NO_SESSION else session.removeprefix("ses-")


def resolve_scans(ids: Sequence[str], sessions: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """Each row's subject and session, given IDs that may include the session. None is ``""``."""
    joined_ids = "\0".join(ids)
    if not any(sessions) and "_ses-" not in joined_ids and ".long." not in joined_ids:
        return list(ids), [""] * len(ids)
    scans = list(map(split_scan_id, ids))
    return [subject for subject, _ in scans], [
        normalize_session(subject, session or id_session)
        for (subject, id_session), session in zip(scans, sessions or [""] * len(ids), strict=True)
    ]


def label_rows(subjects: list[str], sessions: list[str]) -> RowLabels:
    """Label rows by subject, or by scan if a subject has several sessions."""
    if len(set(subjects)) == len(subjects):
        dim, coords = "subject", dict[str, Any](subject=subjects)
    else:
        scans = [
            f"{subject}_{session}" for subject, session in zip(subjects, sessions, strict=True)
        ]
        counts = Counter(scans)
        if repeated := [k for k, scan in enumerate(scans) if counts[scan] > 1]:
            names = (scans[k] if sessions[k] else subjects[k] for k in repeated)
            raise ValueError(
                f"Each scan must be unique, but {format_labels(dict.fromkeys(names))} is "
                "duplicated. Remove duplicates, or distinguish visits in a column named session."
            )
        dim, coords = "scan", {"scan": scans, "subject": ("scan", subjects)}
    if any(sessions):
        coords["session"] = dim, np.array(sessions)
    return RowLabels(dim, coords)
