import pytest
import torch

pytest.register_assert_rewrite("tests.consumers.digests")

from tests.consumers import logits  # noqa: E402


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Where the tiny models are written."""
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def assert_logits(record_property):
    """Compare the logits that a consumer wrote to a file with those of transformers for a folder."""

    def compare(consumer, file, folder, tolerance=1e-4):
        found, expected = torch.load(file), logits.of_transformers(folder)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
        record_property("logits", (consumer, (found - expected).abs().max().item()))

    return compare


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    differences = [value for report in reports for name, value in report.user_properties if name == "logits"]
    for consumer, largest in dict(sorted(differences)).items():
        terminalreporter.write_line(f"{consumer}: logits within {largest:.1e} of transformers'")
