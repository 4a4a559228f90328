"""The same application on Ray Serve, which places, scales and restarts its replicas.

They share only the store, a folder that every node has at the same path. The cache is kept in it,
so that what one replica compiles or tunes serves them all.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from snell import ArgumentError, DeviceError
from snell.backends import registry
from snell.driver import settings
from snell.serve import app
from snell.serve.options import Options, Scaling

__all__ = ["application"]
NAME = "snell"
TARGET = 16  # requests under way on a replica, above which Ray adds another


class _Replica:
    def __init__(self, options: Options) -> None:
        os.environ["SNELL_CACHE_DIR"] = str(options.store_folder / "cache")
        self.options = options

    def __serve_build_asgi_app__(self) -> FastAPI:
        return app.application(self.options)


def application(args: Mapping[str, Any]) -> Any:
    """For `serve run`, or a config file's `import_path`. The `args` are the flags of `snell serve`,
    with underscores. Ray's own settings say where it listens, so it always needs an API key."""
    scales = {x.name for x in fields(Scaling)}
    for name in args.keys() - scales - {x.name for x in fields(Options)}:
        raise ArgumentError(f"there is no option {name!r}")
    keys = {x: os.environ.get(f"SNELL_{x.upper()}") or None for x in ("api_key", "upload_key")}
    given: dict[str, Any] = keys | {name: x for name, x in args.items() if name not in scales}
    for name in ("api_key", "allow_origin"):
        several = given.get(name) or ()
        given[name] = tuple(several.split() if isinstance(several, str) else several)
    scaling = Scaling(**{name: args[name] for name in scales & args.keys()})
    return _bound(Options(**given).listening_on("a Ray cluster"), scaling)


def _bound(options: Options, scaling: Scaling) -> Any:
    if not options.store:
        raise ArgumentError("on Ray, give --store a folder that every node has at the same path")
    chosen = settings.resolve(options.device, options.budget, options.threads)
    store = str(options.store_folder)
    options = replace(options, device=chosen.device, threads=chosen.threads, store=store)
    gpus = registry.backend(chosen.device).cluster_gpus(chosen.device)
    deployment = serve.deployment(
        name=NAME,
        ray_actor_options={"num_cpus": chosen.threads, "num_gpus": gpus},
        # Far past a replica's own limit, so that it is the one to refuse, in the API's words.
        max_ongoing_requests=4 * (options.max_queue + TARGET),
        max_queued_requests=max(options.max_queue, 1),  # while there is no replica
        graceful_shutdown_timeout_s=options.drain,
        autoscaling_config={
            "min_replicas": scaling.min_replicas,
            "initial_replicas": max(scaling.min_replicas, 1),  # so that a bad model fails now
            "max_replicas": scaling.max_replicas,
            "target_ongoing_requests": options.max_batch or TARGET,
            "downscale_delay_s": scaling.scale_down_after,
        },
    )
    return deployment(serve.ingress()(_Replica)).bind(options)


def deploy(address: str, host: str, port: int, options: Options, scaling: Scaling) -> None:
    """On a running cluster. It returns once the application is up, and leaves it there."""
    bound = _bound(options, scaling)
    if address in ("", "local"):  # for which Ray would start a cluster that ends with this command
        raise ArgumentError("--ray takes 'auto', or the address of a running cluster")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
        serve.start(proxy_location="EveryNode", http_options={"host": host, "port": port})
        serve.run(bound, name=NAME)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise DeviceError(f"Ray can't serve it: {str(error).strip().splitlines()[-1]}") from None
