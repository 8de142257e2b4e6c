"""Expanding file patterns, and parsing each file's subject, session and hemisphere."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fda_lib.core.validation import format_labels
from fda_lib.io.files import PathLike
from fda_lib.io.scans import (
    BIDS_LABEL,
    FREESURFER_SCAN,
    RowLabels,
    label_rows,
    normalize_session,
    split_scan_id,
)

type Files = PathLike | Sequence[PathLike] | Mapping[Any, PathLike]

# BIDS's and FreeSurfer's names, HCP's, and the numbers of ENIGMA's structures.
HEMISPHERE_PATTERNS = {
    "left": re.compile(r"hemi-L|(^|[._])(lh|L|left)[._]|_(1[0-378]|26)\.raw"),
    "right": re.compile(r"hemi-R|(^|[._])(rh|R|right)[._]|_(49|5[0-48])\.raw"),
}
BIDS_ENTITY = re.compile(rf"(?:^|[/_])([a-z]+)-({BIDS_LABEL})")
BIDS_STEM = re.compile(rf"(sub-{BIDS_LABEL})(?:_[a-z]+-{BIDS_LABEL})+")
# Private-use characters, which stand for the placeholders while glob translates a pattern.
PLACEHOLDERS = {"subject": "\ue000", "session": "\ue001"}


class SubjectFile(NamedTuple):
    """A file and its labels. An unknown session or hemisphere is ``""``."""

    path: Path
    subject: str | None
    session: str
    hemisphere: str


def find_files(files: Files) -> list[SubjectFile]:
    """The files of a path, a pattern, a list, or a mapping from subjects or (subject, session)."""
    if isinstance(files, Mapping):
        # A pattern without a match stays as a path, so that reading it names the missing file.
        matches = [
            (path, labels | _parse_key(key))
            for key, pattern in files.items()
            for path, labels in _expand_pattern(pattern) or [(Path(pattern), {})]
        ]
    else:
        patterns = [files] if isinstance(files, str | os.PathLike) else files
        matches = [match for pattern in patterns for match in _expand_pattern(pattern)]
    if not matches:
        raise FileNotFoundError(f"No file matches {files!s}.")
    paths = [path for path, _ in matches]
    ids = [labels.get("subject") or _parse_id(path) for path, labels in matches]
    if None in ids and len(paths) > 1:
        varying = _find_varying_component(paths)
        ids = [labels.get("subject") or varying[k] for k, (_, labels) in enumerate(matches)]
    return [
        _label_file(path, label, labels.get("session", ""))
        for (path, labels), label in zip(matches, ids, strict=True)
    ]


def parse_entities(path: Path) -> dict[str, str]:
    """The BIDS entities in a path. The last value of each is kept."""
    return dict(BIDS_ENTITY.findall(path.as_posix()))


def parse_hemisphere(name: str) -> str:
    return next((side for side, regex in HEMISPHERE_PATTERNS.items() if regex.search(name)), "")


def _parse_key(key: object) -> dict[str, str]:
    return dict(zip(PLACEHOLDERS, map(str, key if isinstance(key, tuple) else [key]), strict=False))


def _parse_id(path: Path) -> str | None:
    if subject := parse_entities(path).get("sub"):
        return f"sub-{subject}"
    return next(filter(FREESURFER_SCAN.fullmatch, reversed(path.parent.parts)), None)


def _label_file(path: Path, label: str | None, session: str) -> SubjectFile:
    subject, id_session = split_scan_id(label or "")
    if match := BIDS_STEM.fullmatch(subject):
        subject = match[1]
    if not session and not id_session:
        longitudinal = filter(FREESURFER_SCAN.fullmatch, reversed(path.parent.parts))
        session = parse_entities(path).get("ses") or next(longitudinal, "")
    session = normalize_session(subject, session or id_session)
    return SubjectFile(path, subject or None, session, parse_hemisphere(path.name))


def _expand_pattern(pattern: PathLike) -> list[tuple[Path, dict[str, str]]]:
    """Each matching path, with the text that its placeholders matched."""
    path = Path(pattern).expanduser()
    if path.exists() or not re.search(r"[*?[]|\{(subject|session)\}", str(path)):
        return [(path, {})]
    # An existing directory is literal, even with brackets in its name.
    root = next((parent for parent in path.parents if parent.is_dir()), Path())
    template = path.relative_to(root).as_posix()
    for name, character in PLACEHOLDERS.items():
        template = template.replace(f"{{{name}}}", character)
    wildcards = re.sub(r"\**[\ue000\ue001][*\ue000\ue001]*", "*", template)
    names = sorted(glob.glob(wildcards, root_dir=root, recursive=True))
    # In {subject}_{session}, underscores belong to the subject: ADNI's IDs have two.
    regexes = [_translate_pattern(template, session) for session in ("[^/_]+?", "[^/]+?")]
    matches = (
        (name, regexes[0].match(Path(name).as_posix()) or regexes[1].match(Path(name).as_posix()))
        for name in names
    )
    return [(root / name, match.groupdict()) for name, match in matches if match]


def _translate_pattern(template: str, session_regex: str) -> re.Pattern[str]:
    regex = glob.translate(template, recursive=True, include_hidden=True, seps="/")
    for name, group in {"subject": "[^/]+?", "session": session_regex}.items():
        regex = regex.replace(PLACEHOLDERS[name], f"(?P<{name}>{group})", 1)
        regex = regex.replace(PLACEHOLDERS[name], f"(?P={name})")
    return re.compile(regex)


def _find_varying_component(paths: list[Path]) -> list[str | None]:
    """The directory or file name in which the paths differ, if there is exactly one."""
    path_components = pd.DataFrame(
        [(*path.parent.parts, path.name.split(".")[0]) for path in paths]
    )
    varying = [k for k in path_components if path_components[k].nunique(dropna=False) > 1]
    if len(varying) == 2 and all(parse_hemisphere(path.name) for path in paths):
        varying.pop()  # a directory for each subject, with a file for each hemisphere
    is_id = len(varying) == 1 and not path_components[varying[0]].str.match("ses-").any()
    return path_components[varying[0]].tolist() if is_id else [None] * len(paths)


def get_subject(file: SubjectFile) -> str:
    if file.subject is None:
        raise ValueError(
            f"Cannot determine the subject ID of {file.path}. Put {{subject}} in the pattern, "
            "pass a mapping from subjects to files, or name a table's ID column with subject=."
        )
    return file.subject


def describe_conflict(paths: Iterable[Path]) -> str:
    """Name files that hold the same scan, and how to select among them."""
    paths = list(dict.fromkeys(paths))
    entities = pd.DataFrame([parse_entities(path) for path in paths])
    if keys := [key for key in entities if entities[key].nunique(dropna=False) > 1]:
        key, value = keys[0], entities[keys[0]].dropna().iloc[0]
        hint = (
            f"They differ in {format_labels(keys)}: select one with '*_{key}-{value}_*' in the "
            f"pattern, or with entities={{{key!r}: {value!r}}} in read_hippunfold."
        )
    else:
        hint = "Narrow the pattern or, if they are visits, put {session} in it."
    return f"{format_labels(paths)}. {hint}"


def label_files(files: Sequence[SubjectFile]) -> RowLabels:
    """Label a response that has one row for each file."""
    by_subject = defaultdict(list)
    for file in files:
        by_subject[get_subject(file)].append(file)
    for subject, group in by_subject.items():
        sessions = [file.session for file in group]
        if conflicts := [file.path for file in group if sessions.count(file.session) > 1]:
            raise ValueError(
                f"{subject!r} has several files for one scan: {describe_conflict(conflicts)}"
            )
        if len(group) > 1 and "" in sessions:
            raise ValueError(
                f"{subject!r} has files with and without a session: "
                f"{format_labels(file.path for file in group)}. Put {{session}} in the pattern, "
                "as in '{session}.long.{subject}' for FreeSurfer."
            )
    return label_rows(list(map(get_subject, files)), [file.session for file in files])
