"""Mutation testing with one build.

cargo-mutants chooses the mutations, and would build the engine once for each. Here they all go into one copy of the
tree. Each is a second body for its function, which runs when the variable MUTANT holds its number.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SWITCH = """
fn mutant() -> usize {
    static NUMBER: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *NUMBER.get_or_init(|| std::env::var("MUTANT").map_or(usize::MAX, |it| it.parse().unwrap()))
}
"""
CARGO = ["--profile", "lab", "--locked", "--message-format", "json"]
# A mutant that hangs or grows without bound has been caught.
LIMITS = ["prlimit", "--cpu=90", "--core=0", f"--as={4 << 30}"]


@dataclass(frozen=True)
class Mutant:
    number: int
    name: str
    file: str
    # The index of its function's first line of body, and that body with the mutation.
    start: int
    body: str


def prepare(number: int, listed: dict[str, Any]) -> Mutant:
    lines = Path(listed["file"]).read_text().splitlines(keepends=True)
    first, last = (
        listed["function"]["span"][end]["line"] - 1 for end in ("start", "end")
    )
    start = 1 + next(
        it for it in range(first, last) if re.match(r"\s*[^/\s].*\{$|\s*\{$", lines[it])
    )
    cut, resume = (
        sum(map(len, lines[start : it["line"] - 1])) + it["column"] - 1
        for it in (listed["span"]["start"], listed["span"]["end"])
    )
    body = "".join(lines[start:last])
    rest = (
        body[resume:].removeprefix(",")
        if listed["genre"] in ("MatchArm", "StructField")
        else body[resume:]
    )
    return Mutant(
        number,
        listed["name"],
        listed["file"],
        start,
        body[:cut] + listed["replacement"] + rest,
    )


def write(mutants: list[Mutant], tree: Path) -> dict[tuple[str, int], Mutant]:
    """Returns the mutant that each added line belongs to."""
    owners = {}
    for file in map(str, Path("engine/src").rglob("*.rs")):
        lines: list[str] = []
        for index, line in enumerate(Path(file).read_text().splitlines()):
            for mutant in (
                it for it in mutants if (it.file, it.start) == (file, index)
            ):
                for added in f"if crate::mutant() == {mutant.number} {{ return {{\n{mutant.body}}}; }}".splitlines():
                    lines.append(added)
                    owners[file, len(lines)] = mutant
            lines.append(line)
        (tree / file).write_text(
            "\n".join([*lines, SWITCH if file.endswith("src/lib.rs") else ""])
        )
    return owners


def cargo(tree: Path, *arguments: str) -> list[dict[str, Any]]:
    result = subprocess.run(
        ["cargo", *arguments, *CARGO],
        cwd=tree,
        capture_output=True,
        text=True,
        check=False,
    )
    return [json.loads(line) for line in result.stdout.splitlines()]


def keep_viable(mutants: list[Mutant], tree: Path) -> list[Mutant]:
    """Drops those that do not compile."""
    while True:
        owners = write(mutants, tree)
        messages = [
            it["message"]
            for it in cargo(tree, "check", "-p", "rdmux-engine")
            if "message" in it
        ]
        errors = [it for it in messages if it["level"] == "error"]
        spans = [
            span
            for it in errors
            for part in [it, *it["children"]]
            for span in part["spans"]
        ]
        unviable = {owners.get((it["file_name"], it["line_start"])) for it in spans} - {
            None
        }
        if errors and not unviable:
            raise SystemExit(errors[0]["rendered"])
        if not errors:
            return mutants
        mutants = [it for it in mutants if it not in unviable]


def passes(number: int, tests: list[list[str]]) -> bool:
    environment = os.environ | {"MUTANT": str(number)}
    runs = (
        subprocess.run(LIMITS + it, env=environment, capture_output=True, check=False)
        for it in tests
    )
    return all(it.returncode == 0 for it in runs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="lab/mutants")
    parser.add_argument("tree", type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "--count", type=int, default=200, help="how many mutants that compile to run"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    parser.add_argument(
        "--only",
        type=int,
        nargs="+",
        metavar="NUMBER",
        help="run only these of the sample",
    )
    options = parser.parse_args()
    for file in subprocess.check_output(["git", "ls-files"], text=True).splitlines():
        (options.tree / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, options.tree / file)

    listed = json.loads(
        subprocess.check_output(
            ["cargo", "mutants", "-p", "rdmux-engine", "--list", "--json"]
        )
    )
    # A function that returns an opaque type cannot have two bodies.
    listed = [
        it
        for it in listed
        if it["function"] and "impl " not in it["function"]["return_type"]
    ]
    sample = random.Random(options.seed).sample(listed, 2 * options.count)
    mutants = keep_viable([prepare(*it) for it in enumerate(sample)], options.tree)[
        : options.count
    ]
    write(mutants, options.tree)
    built = cargo(
        options.tree,
        "test",
        "--no-run",
        "-p",
        "rdmux-engine",
        "-p",
        "rdmux-simulator",
        "--lib",
        "--tests",
    )
    programs = {
        it["target"]["name"]: it["executable"] for it in built if it.get("executable")
    }
    seeds = [
        [programs["seeds"], "--exact", "the_invariants_hold"],
        [programs["seeds"], "rare_cases"],
    ]
    tests = [[programs["rdmux_engine"]], *seeds]
    if not passes(len(sample), tests):
        raise SystemExit("the tests fail with no mutation")

    mutants = [it for it in mutants if not options.only or it.number in options.only]
    caught = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for mutant, has_survived in zip(
            mutants, pool.map(lambda it: passes(it.number, tests), mutants)
        ):
            caught += not has_survived
            if has_survived:
                print(f"{mutant.number}: {mutant.name}", flush=True)
    print(
        f"{caught} of {len(mutants)} caught. To try other tests on one, run them in {options.tree} with MUTANT=NUMBER."
    )


if __name__ == "__main__":
    main()
