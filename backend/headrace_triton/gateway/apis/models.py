"""The list of models, and the health check."""

from http import HTTPStatus

from headrace_triton.gateway.calls import Call
from headrace_triton.gateway.errors import ApiError


async def list_models(call: Call) -> dict[str, object]:
    """Lists the models and their LoRA adapters."""
    models = await call.services.catalog.models(call.authorization, refresh=True)
    return {"object": "list", "data": [model.card() for model in models]}


async def get_model(call: Call) -> dict[str, object]:
    """Describes one model."""
    return (await call.resolve(call.path_parameters["model"])).card()


async def health(call: Call) -> dict[str, object]:
    """Answers 200 if Triton is ready, and otherwise 503."""
    if not await call.services.triton.is_ready():
        raise ApiError("Triton is not ready", HTTPStatus.SERVICE_UNAVAILABLE)
    return {"status": "ready"}
