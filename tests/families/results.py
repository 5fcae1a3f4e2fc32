"""The sweep's results: one JSON line for each run, of which the last for a cell counts."""

import json

# In a layout's place: one process, at the default precision, over changing shapes.
SHAPES = "shapes"
LEAST_SHARES = {"quantized": 0.9, "fused": 0.9, "sharded": 0.7}


def read_results(path):
    """By family and layout. A line that a kill has cut short is passed over."""
    results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        try:
            result = json.loads(line)
        except ValueError:
            continue
        results[result["family"], result["layout"]] = result
    return results


def append_result(path, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"\n{json.dumps(result)}")


def shortfall(result):
    """Why a result does not count. None if it does."""
    if result["layout"] == SHAPES and "traced" in result:
        return _shortfall_over_shapes(result)
    if result["outcome"] == "mismatch":
        return (
            f"mismatch: loss error {result['loss_error']:.1e}, gradient error "
            f"{result['gradient_error']:.1e} at {result['where']}"
        )
    if result["outcome"] != "match":
        return f"{result['outcome']}: {result['reason']}"
    for share, least in LEAST_SHARES.items():
        if result[share] < least and (share != "sharded" or result["layout"] == "tp"):
            return (
                f"it matches, but only {result[share]:.0%} is {share}; {result[f'why_not_{share}']}"
            )
    return None


def _shortfall_over_shapes(result):
    traces, shapes = sum(result["traced"]), len(result["traced"])
    if result["outcome"] == "mismatch":
        return f"mismatch: loss error {result['loss_error']:.1e}"
    if not all(result["compiled"]):
        return f"{result['compiled'].count(False)} of {shapes} shapes ran no graph"
    return f"{traces} of {shapes} shapes were traced" if traces > 1 else None
