"""Follows each page of the manual from top to bottom, in an empty folder, as a reader would.

- A `bwk` fence is saved as NAME.bwk, and compiles for every target that has its instructions.
- The `python` fences of a page run in one namespace. One that starts with `# NAME.py` is also saved as that
  file. One that starts with `# from PATH` is not run: it quotes that file of the repository.
- A `text` fence that comes straight after a `python` fence is part of what that printed.
- The `bwgen` commands of a `sh` or `console` fence run. In a `console` fence, what follows a command is
  part of its output.

In a quotation and in output, `...` stands for anything left out.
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
SAVED, QUOTED = re.compile(r"# (\w+\.py)\n"), re.compile(r"# from (\S+)\n")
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


def assert_quotes(shown, whole, title):
    rest = " ".join(whole.split())
    for piece in filter(None, map(str.strip, " ".join(shown.split()).split("..."))):
        assert piece in rest, f"{title} lacks `{piece}`:\n{whole}"
        rest = rest.partition(piece)[2]


def run_python(fence, page, namespace, capsys):
    """Returns what it printed. A traceback gives the line of the page, or of the file that it is saved as."""
    text, name = fence[2], page
    if saved := SAVED.match(text):
        (name := Path(saved[1])).write_text(text, encoding="utf-8")
    else:
        text = "\n" * fence.string.count("\n", 0, fence.start(2)) + text
    capsys.readouterr()
    exec(compile(text, name, "exec"), namespace)
    return capsys.readouterr().out


def run_command(arguments, shown, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main(shlex.split(arguments, comments=True))
    output = "".join(capsys.readouterr())
    assert ended.value.code == (2 if shown and shown[0].startswith("error") else 0), output
    assert_quotes(" ".join(shown), output, f"`bwgen {arguments}`")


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
    for folder in ("samples", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    source, namespace, missing = PAGES[page].read_text("utf-8"), {"__name__": "__main__"}, set()
    for fence in FENCE.finditer(source):
        language, text = fence.groups()
        if language == "bwk":
            save_and_compile(text)
        elif language == "python" and (quoted := QUOTED.match(text)):
            assert_quotes(text[quoted.end() :], (ROOT / quoted[1]).read_text("utf-8"), quoted[1])
        elif language == "python" and not NEEDS_GPU.search(text):
            missing.update(lacks(text))
            if not lacks(text):
                printed = run_python(fence, PAGES[page], namespace, capsys)
                if (shown := FENCE.match(source, fence.end() + 2)) and shown[1] == "text":
                    assert_quotes(shown[2], printed, "what the example printed")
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


def test_the_reference_of_the_tile_layer_has_every_public_name():
    code = re.findall(r"`([^`\n]+)`", FENCE.sub("", PAGES["docs/tile.md"].read_text("utf-8")))
    named = {word for span in code for word in re.findall(r"(?:(?<![\w.])|(?<=\btile\.))\w+", span)}
    assert sorted(set(bwgen.tile.__all__) - named) == []


def test_the_reference_of_the_tile_layer_has_every_code_of_an_error():
    sources = [path.read_text("utf-8") for name in ("tile", "ir") for path in ROOT.glob(f"bwgen/{name}/*.py")]
    codes = set(re.findall(r'(?:misuse\(\s*|code=)"([a-z-]+)"', "".join(sources)))
    page = PAGES["docs/tile.md"].read_text("utf-8")
    assert codes and sorted(code for code in codes if f"`{code}`" not in page) == []
