from pathlib import Path

from kombu import Connection


def test_a_message_is_never_visible_half_written(tmp_path, monkeypatch):
    options = {
        "data_folder_in": tmp_path,
        "data_folder_out": tmp_path,
        "control_folder": tmp_path / "control",
    }
    visible_while_writing = []
    write_text = Path.write_text

    def watched_write(path, *arguments, **keywords):
        write_text(path, *arguments, **keywords)
        visible_while_writing.append(list(tmp_path.glob("*.msg")))

    monkeypatch.setattr(Path, "write_text", watched_write)
    with Connection(
        "filesystem://localhost", transport="scheduler.broker:Transport", transport_options=options
    ) as broker:
        queue = broker.SimpleQueue("celery")
        queue.put({"wake": "up"})

        assert visible_while_writing == [[]]
        assert queue.get(timeout=5).payload == {"wake": "up"}
