"""PTX from a C++ source of this folder, which its macros make one kernel."""

import subprocess
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent


class Compiled:
    """A subclass has a `source`, `macros` and `generate`."""

    arch = "100"
    package, includes = "nvidia-cutlass", ("cutlass_library/source/include",)
    flags = ("-std=c++17",)

    def variant(self):
        return "".join(f"#define {name} {value}\n" for name, value in self.macros().items())

    def recipe(self):
        """Everything that decides the PTX and its launch."""
        return "".join([self.source.read_text(), self.variant(), *self.flags, repr(self.problem)])

    @contextmanager
    def built(self, *flags):
        """Gives the PTX, and the folder of what else nvcc has made."""
        nvcc = ["nvcc", "-DNDEBUG", "-w", "--expt-relaxed-constexpr", *self.flags, *flags, "-I."]
        nvcc += [f"-I{distribution(self.package).locate_file(folder)}" for folder in self.includes]
        nvcc += [f"-gencode=arch=compute_{self.arch}a,code=compute_{self.arch}a"]
        with TemporaryDirectory() as folder:
            Path(folder, "variant.h").write_text(self.variant())  # nvcc would split -D at its commas
            subprocess.run([*nvcc, self.source], cwd=folder, check=True)
            yield Path(folder, f"{self.source.stem}.ptx").read_text(), folder
