from fewbits._bench import harness, llama, models

SHAPE = llama.Shape(vocabulary=64, width=128, inner=128, blocks=2, heads=2, key_heads=1)


def test_the_suite_runs_on_a_small_model(device, monkeypatch):
    monkeypatch.setattr(harness, "ROUNDS", 1)
    monkeypatch.setattr(models, "NEW_TOKENS", 2)
    monkeypatch.setattr(models, "CPU_SCHEMES", ["mxfp4"])
    monkeypatch.setattr(models, "GPU_SCHEMES", ["nvfp4"])
    rows = [*models.generating_rows(SHAPE), *models.compiled_rows(SHAPE, device, "eager")]
    assert [row.work.split()[-1] for row in rows] == ["mxfp4", "nvfp4", "nvfp4", "nvfp4"]
    assert rows[0].ratio == rows[0].peer_seconds / rows[0].seconds
