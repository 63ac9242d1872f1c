"""Find the first step at which two runs part, and what differed. Exits 0 if nothing did."""

import contextlib

import click

from virtualflow_cli import options
from virtualflow_cli.comparison import compare
from virtualflow_cli.job_source import find_on_cluster, is_on_cluster
from virtualflow_cli.output_lines import warn
from virtualflow_cli.stored_run import find_run


@click.command(help=__doc__)
@options.job(options.STORED_RUN, "a", metavar=None)
@options.job("the other run, given in the same way", "b", metavar=None)
@options.cluster
def command(a: str, b: str, cluster: options.ClusterFlags) -> int:
    with contextlib.ExitStack() as stack:
        runs = []
        for source, other in ((a, b), (b, a)):
            # The flags that choose a cluster are refused only if neither run is on one.
            if (is_on_cluster(source) or not is_on_cluster(other)) and (reader := find_on_cluster(source, cluster)):
                from virtualflow_cli.remote.fetched_run import fetched_run

                runs.append(stack.enter_context(fetched_run(reader, warn)))
            else:
                runs.append(find_run(source))
        comparison = compare(*runs)
    print(comparison.text)
    return int(not comparison.same)
