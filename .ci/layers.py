#!/usr/bin/env python3
"""Fails if the workspace's crates, or the folders of one crate, depend on each other in a cycle."""

import json
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Graph = dict[str, set[str]]

# A cycle alone would not show these, as nothing else in the workspace need depend on them.
LEAVES = {"wakeline-core": set(), "wakeline-hal": {"wakeline-core"}, "wakeline-trace": {"wakeline-core"}}
# In these, a way round through a file that is in no folder counts too.
RUNTIME = {"wakeline", *LEAVES}


def code_of(file: Path) -> str:
    return re.sub(r"//.*", "", file.read_text())


def first_names(prefix: str, code: str) -> set[str]:
    """What follows `prefix` in each path, or in each branch of a `use` with braces."""
    names = set()
    for found in re.finditer(rf"(?<![\w:]){prefix}(\w+|\{{[^;]*\}})", code):
        branches = found[1].removeprefix("{")
        while re.search(r"\{[^{}]*\}", branches):
            branches = re.sub(r"\{[^{}]*\}", "", branches)
        names.update(re.findall(r"(?:^|,)\s*(\w+)", branches))
    return names


def parts_of(source: Path) -> Graph:
    """For each folder and file directly under `source`, the others that it uses."""
    files = [file for file in source.rglob("*.rs") if file.name not in ("lib.rs", "main.rs")]
    part = {file: file.relative_to(source).parts[0].removesuffix(".rs") for file in files}
    home = {name: name for name in part.values()}
    root = "".join(code_of(file) for file in source.glob("lib.rs"))
    for name, items in re.findall(r"\buse (\w+)::([^;]*);", root):
        if name in part.values():
            if items == "*":
                code = "".join(code_of(file) for file in files if part[file] == name)
                items = " ".join(re.findall(r"^pub(?:\(crate\))? (?:\w+ )+?(\w+)\s*[:<({=;]", code, re.MULTILINE))
            home.update({item: name for item in re.findall(r"\w+", items) if item not in home})
    graph: Graph = {name: set() for name in part.values()}
    for file in files:
        depth = len(file.relative_to(source).parts) - (file.name == "mod.rs")
        # In an inline module, such as a file's tests, `super` is the file itself.
        code = re.sub(r"^mod \w+ \{.*?^\}", lambda it: it[0].replace("super::", ""), code_of(file), flags=re.MULTILINE | re.DOTALL)
        used = first_names("crate::", code) | first_names("super::" * depth, code)
        graph[part[file]] |= {home[name] for name in used if name in home} - {part[file]}
    return graph


def folders_of(source: Path, through_files: bool) -> Graph:
    """For each folder under `source`, the folders that it uses."""
    parts = parts_of(source)
    folders = {name for name in parts if (source / name).is_dir()}
    graph: Graph = {}
    for folder in folders:
        reached, ahead = set(), set(parts[folder])
        while ahead:
            name = ahead.pop()
            reached.add(name)
            ahead |= parts[name] - reached if through_files and name not in folders else set()
        graph[folder] = (reached & folders) - {folder}
    return graph


def cycle_in(graph: Graph) -> str | None:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return " uses ".join(reversed(error.args[1]))
    return None


def main() -> None:
    listed = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version", "1"])
    packages = json.loads(listed)["packages"]
    crates = {it["name"]: {to["name"] for to in it["dependencies"] if "path" in to} for it in packages}
    faults = [f"{name} uses {other}" for name, below in LEAVES.items() for other in crates[name] - below]
    faults += filter(None, [cycle_in(crates)])
    for package in packages:
        source = Path(package["manifest_path"]).with_name("src")
        cycle = cycle_in(folders_of(source, through_files=package["name"] in RUNTIME))
        faults += [f"in {package['name']}, {cycle}"] if cycle else []
    if faults:
        sys.exit("\n".join(f"error: dependencies must point down, but {fault}" for fault in faults))


main()
