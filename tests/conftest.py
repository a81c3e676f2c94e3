import os
import tempfile

# Before jaxspec reads it. Tests share compiled programs with each other, and never with the user's own cache.
os.environ["JAXSPEC_HOME"] = os.environ.get("JAXSPEC_TEST_HOME") or tempfile.mkdtemp(prefix="jaxspec-tests-")
