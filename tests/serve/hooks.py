"""For Schemathesis: most requests name a model that is there, and so get past the 404."""

import itertools

import schemathesis

TURNS = itertools.cycle([True, True, True, False])


@schemathesis.hook
def before_call(context, case, **_):
    if not next(TURNS):
        return
    if isinstance(case.body, dict) and "model" in case.body:
        case.body["model"] = "rows" if "embeddings" in case.path else "tiny"
    if "name" in (case.path_parameters or ()) and "repository" not in case.path:
        case.path_parameters["name"] = "rows"
