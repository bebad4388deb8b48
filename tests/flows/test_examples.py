"""The examples of the docs that need a Prefect server."""

from tests import examples
from tests.checkpoints import save_cosmos


def test_the_service_page(server, tmp_path, bucket, monkeypatch):
    source = save_cosmos(tmp_path / "model.pt")
    examples.as_default_store(bucket, source, monkeypatch)
    plain, export, deployment, scheduled = (
        examples.in_bucket([word.replace("/data/", f"{tmp_path}/") for word in words], bucket)
        for words in examples.commands("service.md")
    )
    assert (plain, export[1].partition("=")[0]) == (scheduled[:2], "PREFECT_API_URL")
    (tmp_path / "runs").mkdir()
    with server.serving(*scheduled[2:]):
        server.python("-m", *deployment)
        assert len(server.call("GET", "deployments/name/sweep/scheduled")["schedules"]) == 1
    assert len(list(tmp_path.glob("tp4/model_model_mp_*.pt"))) == 4
