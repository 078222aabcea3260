"""Follows each page of the manual from top to bottom, in an empty folder, as a reader would.

- A `bwk` fence is saved as NAME.bwk, and compiles for every target that has its instructions.
- The `python` fences of a page run in one namespace.
- The `bwgen` commands of a `sh` or `console` fence run. In a `console` fence, what follows a command is
  part of its output, with `...` for anything left out.
"""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

import bwgen
from bwgen.cli import main
from bwgen.isa.targets import TARGETS
from bwgen.lang import load

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:\$ )?(?:\.venv/bin/)?bwgen (.*)")
NEEDS_GPU = re.compile(r"""bwgen (bench|tune|selftest)\b|--device gpu|device=["'](gpu|cuda)|\.cuda\(\)""")


def save_and_compile(text):
    if text.startswith("schedule"):  # a block alone, to paste into a plain product
        text = (ROOT / "samples/gemm.bwk").read_text().rstrip().removesuffix("}") + text + "}\n"
    path = Path(f"{load(text).name}.bwk")
    path.write_text(text, encoding="utf-8")
    compiled = []
    for arch in TARGETS:
        try:
            compiled.append(bwgen.compile(path, arch).ptx)
        except bwgen.SpecError as error:
            if error.code != "target-lacks":
                raise
    assert compiled


def commands(language, text):
    """Each line that is typed, and the lines that the page shows as its output."""
    typed = []
    for line in text.replace("\\\n", " ").splitlines():
        if language != "console" or line.startswith("$ "):
            typed.append((line, []))
        elif typed and line.strip():
            typed[-1][1].append(line)
    return typed


def run_command(arguments, shown, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main(shlex.split(arguments, comments=True))
    output = "".join(capsys.readouterr())
    assert ended.value.code == (2 if shown and shown[0].startswith("error") else 0), output
    rest = " ".join(output.split())
    for piece in " ".join(" ".join(shown).split()).split("..."):
        assert piece.strip() in rest, f"`bwgen {arguments}` printed:\n{output}"
        rest = rest.partition(piece.strip())[2] if piece.strip() else rest


def lacks(code):
    return [
        package
        for package, use in (("torch", r"\btorch\b"), ("cuda", r"cubin"))
        if re.search(use, code) and not find_spec(package)
    ]


@pytest.mark.parametrize(
    "page", [name for name, path in PAGES.items() if FENCE.search(path.read_text("utf-8"))]
)
def test_the_examples_of_a_page_work_as_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("samples").symlink_to(ROOT / "samples")
    source, namespace, missing = PAGES[page].read_text("utf-8"), {"__name__": "__main__"}, set()
    for fence in FENCE.finditer(source):
        language, text = fence.groups()
        if language == "bwk":
            save_and_compile(text)
        elif language == "python" and not NEEDS_GPU.search(text):
            missing.update(lacks(text))
            if not lacks(text):  # the blank lines make a traceback give the page's own line
                exec(
                    compile("\n" * source.count("\n", 0, fence.start(2)) + text, PAGES[page], "exec"),
                    namespace,
                )
        elif language in ("sh", "bash", "console"):
            for line, shown in commands(language, text):
                if (command := COMMAND.fullmatch(line)) and not NEEDS_GPU.search(line) and not lacks(line):
                    run_command(command[1], shown, capsys)
    if missing:
        pytest.skip(f"the other examples pass, and the rest need {', '.join(missing)}")


@pytest.mark.parametrize("page", PAGES)
def test_every_link_of_a_page_leads_to_a_file(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", PAGES[page].read_text("utf-8")))
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []
