"""Runs the step of the command line that applies ``--quantize``."""

from trtquant.cli import arguments, parse_job, quantizing, sources

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def done(line, source=None):
    """The source and the result of quantizing it, with no export."""
    job = parse_job.job_of(arguments.parser().parse_args(["check", "--target=sm120", *line.split()]))
    source = source or sources.load(job)
    return source, quantizing.quantize(source, job)
