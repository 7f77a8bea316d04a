"""`fewbits compare` measures schemes on a model."""

import argparse
import collections
import itertools
import math
from pathlib import Path

from .._formats import scheme as parse
from .._quant.scheme_arguments import completed
from .._runtime import format_size
from ..nn._comparison import report
from ..nn._conversion.patterns import Rules
from . import model_options, options, output
from .text import read_text

HELP = "Measure what each scheme costs a model in quality, and saves in size and time."
_SCHEMES = ("int8:row", "e4m3:row", "int4:32:zp", "nvfp4", "mxfp4")
# This is far more than any tokenizer puts in a token, on average.
_CHARACTERS_PER_TOKEN = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)
    add = parser.add_argument
    add(
        "--schemes",
        nargs="+",
        action="extend",
        metavar="SCHEME",
        help=f"Compare these schemes. The default is {' '.join(_SCHEMES)}.",
    )
    add(
        "--budget",
        type=float,
        metavar="BITS",
        help="Also pick a scheme for each layer, within this mean of bits per weight.",
    )
    model_options.add_choice_of_layers(parser)
    add(
        "--text",
        type=model_options.path,
        metavar="FILE",
        help="Measure perplexity and KL divergence on this text.",
    )
    options.add_encoding(parser, "the text")
    tokens, rows = model_options.count(3, 1 << 24), model_options.count(1, 1 << 16)
    add(
        "--tokens",
        type=tokens,
        default=2048,
        metavar="N",
        help="Use this many tokens of the text. The default is 2048.",
    )
    add(
        "--window",
        type=tokens,
        default=512,
        metavar="N",
        help="Run this many tokens at once. The default is 512.",
    )
    add(
        "--batch",
        type=rows,
        default=1,
        metavar="N",
        help="Time the products with this many rows. The default is 1.",
    )
    add(
        "--plot",
        type=model_options.path,
        nargs="?",
        const=Path("compare.png"),
        metavar="FILE",
        help="Draw quality against size. The default file is compare.png.",
    )
    options.add_json(parser)
    options.add_device(parser, "the GPU if there is one")


def run(arguments: argparse.Namespace) -> int:
    asked = map(parse, arguments.schemes or _SCHEMES)
    schemes = list(dict.fromkeys(completed(scheme, "--schemes") for scheme in asked))
    if arguments.budget is not None and not 0 < arguments.budget < math.inf:
        raise ValueError(f"--budget is {arguments.budget}, but must be a positive number of bits")
    output.check_plot(arguments.plot)
    text = None
    if arguments.text:
        length = _CHARACTERS_PER_TOKEN * max(arguments.tokens, 1024)
        text = read_text(arguments.text, arguments.encoding, length)
    request = report.Request(
        schemes,
        Rules.of_patterns(arguments.skip, "--skip"),
        with_embeddings=arguments.embeddings,
        budget=arguments.budget,
        text=text,
        tokens=arguments.tokens,
        window=arguments.window,
        batch=arguments.batch,
        device=options.devices(arguments)[-1],
    )
    with model_options.opened(arguments) as checkpoint:
        found: report.Report = {"model": arguments.model, **report.compare(checkpoint, request)}
    if arguments.json:
        output.print_json(found)
    else:
        _print(found)
    if arguments.plot:
        _plot(found, arguments.plot)
    return 0


def _print(found: report.Report) -> None:
    model = output.printable(found["model"])
    print(f"{model}: {found['layers']} layers, {found['weights']:,} weights\n")
    has_text = bool(found["tokens"])
    original: report.Row = {**found["original"], "scheme": found["original"]["dtype"]}
    output.print_table(
        ["scheme", "bits", "size", "SNR", "speed", *["perplexity", "KL"] * has_text],
        [_cells(row, has_text) for row in (original, *found["schemes"])],
    )
    if found["speed_over"]:
        print(
            f"\nSpeed is that of the layers' products at batch {found['batch']} on "
            f"{found['device']}, over {found['speed_over']}."
        )
    if has_text:
        print(f"Perplexity and KL are on {found['tokens']:,} tokens, with their standard errors.")
    print()
    output.print_table(
        ["scheme", "worst layers"],
        [[output.shortened(r["scheme"]), _worst(r)] for r in found["schemes"]],
        (0, 1),
    )
    if "plan" in found:
        counts = collections.Counter(found["plan"].values()).most_common()
        shares = ", ".join(f"{count} in {output.shortened(scheme)}" for scheme, count in counts)
        print(f"\nThe budget's layers: {shares}. --json lists them, for fewbits quantize --plan.")


def _cells(row: report.Row, has_text: bool) -> list[str]:
    cells = [output.shortened(row["scheme"]), f"{row['bits']:.2f}", format_size(row["bytes"])]
    cells.append(f"{row['snr_db']:.1f} dB" if "snr_db" in row else "")
    cells.append(f"{row['speed']:.2f}x" if row.get("speed") else "")
    if has_text:
        cells.append(f"{row['perplexity']:.3f} +- {row['perplexity_error']:.3f}")
        cells.append(f"{row['kl']:.4f} +- {row['kl_error']:.4f}" if "snr_db" in row else "")
    return cells


def _worst(row: report.Row) -> str:
    return ", ".join(f"{name} ({row['layer_snr_db'][name]:.1f} dB)" for name in row["worst_layers"])


def _plot(found: report.Report, path: Path) -> None:
    has_text = bool(found["tokens"])
    with output.plotting(path) as axes:
        for row, marker in zip(found["schemes"], itertools.cycle("os^Dv<>")):
            point = row["bytes"] / 1e6, row["kl"] if has_text else row["snr_db"]
            if math.isfinite(point[1]) and (point[1] > 0 or not has_text):
                label = output.shortened(row["scheme"])
                axes.errorbar(*point, yerr=row.get("kl_error"), fmt=marker, capsize=3, label=label)
        if axes.lines:
            axes.set_yscale("log" if has_text else "linear")
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        axes.margins(0.15)
        axes.set_xlabel("size (MB)")
        axes.set_ylabel(
            "KL divergence (nats per token)" if has_text else "signal-to-noise ratio (dB)"
        )
        axes.set_title(output.printable(found["model"])[-70:], parse_math=False)
