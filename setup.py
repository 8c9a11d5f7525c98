"""Maps the four source folders into the one `fusee` package. Metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

FOLDERS = {"fusee": "dsl", "fusee.ir": "ir", "fusee.backends": "backends", "fusee.runtime": "runtime"}

PACKAGES = {
    ".".join([package, *marker.parent.relative_to(folder).parts]): marker.parent.as_posix()
    for package, folder in FOLDERS.items()
    for marker in sorted(Path(folder).rglob("__init__.py"))
}

setup(
    packages=list(PACKAGES),
    package_dir=PACKAGES,
    package_data={"": ["py.typed", "include/*.h", "native/*.c", "native/*.h"]},
)
