"""Appends a run's metrics to metrics.jsonl and to TensorBoard event files."""

import json
import time
from typing import Any

from td3.runs.directory import RunDirectory
from td3.types import MetricsRecord
from td3.utils.files import write_atomically


class MetricsWriter:
    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.written_count = 0
        self.last_record: MetricsRecord | None = None
        self.event_writer: Any = None

    def write_records(self, records: list[MetricsRecord]) -> None:
        """Bring the files up to date with all `records` of the run."""
        count = self.written_count
        if self.event_writer is None or (count and records[count - 1] is not self.last_record):
            self._rewrite_metrics(records)
        elif new_records := records[count:]:
            with self.directory.metrics_file.open("a", encoding="utf-8") as file:
                file.write(format_json_lines(new_records))
            self._write_events(new_records)
        self.written_count, self.last_record = len(records), records[-1] if records else None

    def close(self) -> None:
        if self.event_writer:
            self.event_writer.close()

    def _rewrite_metrics(self, records: list[MetricsRecord]) -> None:
        """A killed run may have logged steps after its checkpoint, which will now be repeated."""
        from tensorboardX.event_file_writer import EventsWriter  # a slow import that readers skip

        self.close()
        with write_atomically(self.directory.metrics_file) as temporary:
            temporary.write_text(format_json_lines(records), encoding="utf-8")
        events_directory = self.directory.tensorboard_directory
        events_directory.mkdir(exist_ok=True)
        for file in events_directory.glob("events.out.tfevents.*.td3"):
            file.unlink()
        self.event_writer = EventsWriter(str(events_directory / "events"), ".td3")
        self._write_events(records)

    def _write_events(self, records: list[MetricsRecord]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        now = time.time()
        for record in records:
            wall_time = now - records[-1]["seconds"] + record["seconds"]
            event = Event(step=record["step"], wall_time=wall_time)
            for key, value in record.items():
                if "/" in key:
                    event.summary.value.add(tag=key, simple_value=value)
            self.event_writer.write_event(event)
        self.event_writer.flush()


def format_json_lines(records: list[MetricsRecord]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
