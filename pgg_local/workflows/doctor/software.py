"""The checks of this machine's software: torch, the driver, llama.cpp, glibc and a compiler."""

import ctypes
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pgg_local.engines import hardware
from pgg_local.workflows.doctor.diagnosis import Diagnosis

_INSTALL = "Run `PGG_INSTALL=gpu scripts/setup.sh`, or `pip uninstall torch` and then `pip install -r requirements.txt`"
# The first driver of each major version of CUDA, on Linux.
_DRIVERS = {12: "driver 525 or later", 13: "driver 580 or later"}


class TorchBuild(NamedTuple):
    """The installed torch."""

    version: str
    cuda: str | None
    cpu_only: bool


def torch_build() -> TorchBuild | None:
    """What `torch.version` holds, if its source can be read."""
    with suppress(OSError, ValueError, KeyError):
        spec = importlib.util.find_spec("torch")
        text = Path(str(spec and spec.origin)).with_name("version.py").read_text(encoding="utf-8")
        values = dict(re.findall(r"""^(\w+)(?::[^=\n]+)? = ['"]?([^'"\n]*)""", text, re.MULTILINE))
        cuda = re.match(r"\d+\.\d+", values["cuda"])
        cpu_only = all(values.get(name, "None") == "None" for name in ("cuda", "hip", "xpu"))
        return TorchBuild(values["__version__"], cuda[0] if cuda else None, cpu_only)
    return None


def torch(gpu_user: str | None, fix: str = "") -> Diagnosis:
    """Whether torch can use a GPU. `gpu_user` names what needs one, if anything does, and `fix` is another way out."""
    if not hardware.installed("torch"):
        return Diagnosis("torch", "failed", hardware.NO_TORCH)
    build = torch_build()
    if not build:
        return Diagnosis("torch", "unknown", "its build cannot be read")
    if not build.cpu_only:
        return Diagnosis("torch", "ok", build.version + (f", for CUDA {build.cuda}" if build.cuda else ""))
    if not gpu_user:
        return Diagnosis("torch", "ok", f"{build.version}, for the CPU only")
    return Diagnosis("torch", "failed", f"{gpu_user}, and torch {build.version} can use only the CPU. {_INSTALL}.{fix}")


def driver() -> Diagnosis:
    """Whether the driver runs torch's CUDA. Within one major version, an older driver does."""
    build = torch_build()
    number = ctypes.c_int()
    failed = True
    with suppress(OSError, AttributeError):
        failed = ctypes.CDLL(hardware.DRIVER).cuDriverGetVersion(ctypes.byref(number))
    if failed or not (number.value and build and build.cuda):
        return Diagnosis("driver", "unknown", "its version of CUDA, or torch's, cannot be read")
    major, needed = number.value // 1000, int(build.cuda.partition(".")[0])
    supports = f"supports CUDA {major}.{number.value % 1000 // 10}"
    if major >= needed:
        return Diagnosis("driver", "ok", supports)
    text = (
        f"the NVIDIA driver {supports}, and torch {build.version} is built for {build.cuda}. Use a machine with "
        f"{_DRIVERS.get(needed, 'a newer driver')}, put NVIDIA's cuda-compat on LD_LIBRARY_PATH, or install builds of "
        f"torch and vLLM for CUDA {major}."
    )
    return Diagnosis("driver", "failed", text)


def llama_server() -> Diagnosis:
    path = shutil.which(hardware.LLAMA_SERVER)
    return Diagnosis("llama.cpp", "ok" if path else "failed", path or hardware.NO_LLAMA_SERVER)


def glibc() -> Diagnosis:
    """Whether vLLM installs from wheels. Once it is installed, the version no longer matters."""
    library, version = platform.libc_ver()
    if library != "glibc":
        return Diagnosis("glibc", "unknown", "this system has another C library")
    if hardware.installed("vllm") or list(map(int, re.findall(r"\d+", version))) >= [2, 31]:
        return Diagnosis("glibc", "ok", version)
    fault = f"vLLM's llguidance has wheels for glibc 2.31 and later, and this is {version}."
    return Diagnosis("glibc", "warning", f"{fault} To install vLLM, put Rust on the path first, or use a container.")


def compiler() -> Diagnosis:
    """For vLLM on a GPU, where Triton compiles C at first use, which is after the weights have loaded."""
    program = shutil.which(os.environ["CC"]) if os.environ.get("CC") else shutil.which("gcc") or shutil.which("clang")
    fault = "finds no C compiler. Install gcc, load its module, or set CC"
    if program:  # It is asked for the headers, since a module may have added to its search path.
        scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers.
        command = [program, "-E", f"-I{sysconfig.get_paths(scheme)['include']}", "-x", "c", "-"]
        errors = b""
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, timeout=30)
            if not done.returncode:
                return Diagnosis("compiler", "ok", f"{program}, with Python.h")
            errors = done.stderr
        if b"Python.h" not in errors:
            return Diagnosis("compiler", "unknown", f"{program} could not be tried")
        python = f"python{sysconfig.get_python_version()}"
        fault = f"{program} finds no Python.h. Install {python}-dev or {python}-devel, or use a Python from conda or uv"
    # With compiled code in its cache, Triton may need no compiler.
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111 (never raises)
    cached = any(Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")).glob("*/cuda_utils*.so"))
    return Diagnosis("compiler", "warning" if cached else "failed", f"vLLM compiles code for the GPU, but {fault}.")
