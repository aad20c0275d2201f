"""Process Run Crates: a run in a form that repositories and other tools read."""

from dd_harness.provenance.crate import zipped
from dd_harness.provenance.unpacking import unpack
from dd_harness.provenance.writer import CrateWriter, hold_crates
from dd_harness.store.directory import crate_path

__all__ = ["CrateWriter", "crate_path", "hold_crates", "unpack", "zipped"]
