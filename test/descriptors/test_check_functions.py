"""fewbits.test.gemm.check on functions: it passes right ones, and catches and shrinks faults."""

from test_programs import ROOT, code_of


def test_the_code_in_the_manual_runs():
    exec(code_of(ROOT / "docs" / "testing.md"), {"__name__": "__main__"})
