"""The launcher's non-blocking standard output."""

import os

from serving import wait_for
from text_generation_server.launcher.output import BackgroundWriter


def test_a_writer_that_nobody_reads_keeps_the_newest_lines_and_counts_the_rest():
    read_end, write_end = os.pipe()
    reports = []
    writer = BackgroundWriter(write_end, reports.append)
    num_lines = 5000
    for number in range(num_lines):
        writer.write(f"{number:999}\n")
    received = []
    with os.fdopen(read_end) as pipe:
        while not received or received[-1] != num_lines - 1:
            received.append(int(pipe.readline()))
    assert received == sorted(received)
    num_dropped = num_lines - len(received)
    assert num_dropped > 0
    wait_for(lambda: reports and reports[-1] == num_dropped, "the dropped lines to be reported")

    # With the reader gone, neither a write nor the flush at exit may fail.
    writer.write("lost\n")
    writer.finish()
    os.close(write_end)
