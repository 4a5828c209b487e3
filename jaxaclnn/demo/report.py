"""The demo's figures as a table."""

from typing import Any


def table(results: dict[str, Any]) -> str:
    perplexity, split, speed = (results[x] for x in ("perplexity", "split", "tokens_per_second"))
    cost = perplexity["w4a8"] / perplexity["float32"] - 1
    kind = "simulated CPU" if split["platform"] == "cpu" else split["platform"].upper()
    rows = {
        "model": results["model"],
        "text": f"{results['paragraphs']:,} paragraphs, "
        f"{results['predicted_tokens']:,} predicted tokens",
    }
    if "loss" in results:
        rows["loss"] = "{before:.3f} before training, {after:.3f} after".format(**results["loss"])
    rows |= {
        "perplexity": f"{perplexity['float32']:.3f} float32, "
        f"{perplexity['w4a8']:.3f} W4A8 ({cost:+.1%})",
        "split serving": f"attention on {split['attention_devices']} and experts on "
        f"{split['expert_devices']} {kind} devices",
        "split against one device": f"{split['max_loss_difference']:.2g} at most, "
        f"in the loss of {split['predicted_tokens']:,} tokens",
        "tokens a second": f"{speed['float32']:,.0f} float32, {speed['w4a8']:,.0f} W4A8, "
        f"{speed['w4a8_split']:,.0f} W4A8 split",
    }
    if results["peak_memory_bytes"] is not None:
        rows["peak memory"] = f"{results['peak_memory_bytes'] / 1e9:.1f} GB"
    backends = {"operator": "back end", **results["backends"]}
    width = max(map(len, rows | backends)) + 2
    sample = [{"sample": repr(results["sample"])}] if "sample" in results else []
    return "\n".join(
        "".join(f"\n{name:<{width}}{value}" for name, value in part.items())
        for part in (rows, backends, *sample)
    )


def tuning(results: dict[str, Any]) -> str:
    return (
        "held-out perplexity: {before:.3f} before, {after:.3f} after\n".format(
            **results["perplexity"]
        )
        + f"saved in {results['adapter']}"
    )


def speeds(results: dict[str, Any]) -> str:
    """The line that follows generated text."""
    rates = results["tokens_per_second"].items()
    return "tokens a second: " + ", ".join(f"{x:,.1f} {name}" for name, x in rates if x)
