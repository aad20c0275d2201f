"""Process Run Crates: a run in a form that repositories and other tools read."""

from dd_harness.provenance.crate import zipped
from dd_harness.provenance.unpacking import unpack
from dd_harness.provenance.writer import CrateWriter, crate_path

__all__ = ["CrateWriter", "crate_path", "unpack", "zipped"]
