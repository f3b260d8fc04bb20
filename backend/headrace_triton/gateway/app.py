"""The gateway's routes."""

import functools
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from headrace.base.messages import show
from headrace_triton.gateway import openapi
from headrace_triton.gateway.apis import anthropic, audio, chat, completions, labels, models, pooling, tokens
from headrace_triton.gateway.apis.anthropic_request import CountBody, MessageBody
from headrace_triton.gateway.apis.responses import handlers as responses
from headrace_triton.gateway.apis.responses.request import ResponseBody
from headrace_triton.gateway.calls import Services
from headrace_triton.gateway.endpoint import ApiRoute, Endpoint, json_response
from headrace_triton.gateway.errors import ApiError

ROUTES = (
    ApiRoute("GET", "/v1/models", models.list_models),
    ApiRoute("GET", "/v1/models/{model:path}", models.get_model),
    ApiRoute("POST", "/v1/chat/completions", chat.create, chat.ChatBody, "chatcmpl-"),
    ApiRoute("POST", "/v1/completions", completions.create, completions.CompletionBody, "cmpl-"),
    ApiRoute("POST", "/v1/embeddings", pooling.embed, pooling.EmbeddingBody, "embd-"),
    *(
        ApiRoute("POST", path, pooling.rerank, pooling.RerankBody, "rerank-")
        for path in ("/v1/rerank", "/v2/rerank", "/rerank")
    ),
    *(ApiRoute("POST", path, pooling.score, pooling.ScoreBody, "score-") for path in ("/v1/score", "/score")),
    ApiRoute("POST", "/classify", labels.classify, labels.ClassifyBody, "classify-"),
    ApiRoute("POST", "/embed_sparse", labels.embed_sparse, labels.SparseBody, "embd-"),
    ApiRoute("POST", "/v1/audio/transcriptions", audio.transcribe, audio.AudioBody, "transcribe-"),
    ApiRoute("POST", "/v1/audio/translations", audio.translate, audio.AudioBody, "translate-"),
    ApiRoute("POST", "/tokenize", tokens.tokenize, tokens.TokenizeBody),
    ApiRoute("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeBody),
    ApiRoute("POST", "/v1/responses", responses.create, ResponseBody, "resp_"),
    ApiRoute("POST", "/v1/responses/input_tokens", responses.count_tokens, ResponseBody),
    ApiRoute("GET", "/v1/responses/{response_id}", responses.retrieve),
    ApiRoute("DELETE", "/v1/responses/{response_id}", responses.delete),
    ApiRoute("POST", "/v1/responses/{response_id}/cancel", responses.cancel),
    ApiRoute("GET", "/v1/responses/{response_id}/input_items", responses.list_input_items),
    ApiRoute("POST", "/v1/messages", anthropic.create, MessageBody, "msg_", is_anthropic=True),
    ApiRoute("POST", "/v1/messages/count_tokens", anthropic.count_tokens, CountBody, is_anthropic=True),
    ApiRoute("GET", "/health", models.health, needs_key=False),
)


def build_app(services: Services) -> Starlette:
    document = functools.cache(lambda: openapi.document(ROUTES))

    async def serve_document(request: Request) -> Response:
        return json_response(document(), HTTPStatus.OK)

    async def serve_page(request: Request) -> Response:
        return HTMLResponse(openapi.PAGE)

    routes = [Route(route.path, Endpoint(route, services), methods=[route.method]) for route in ROUTES]
    routes += [Route("/openapi.json", serve_document), Route("/docs", serve_page)]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refuse_route})


async def _refuse_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {show(request.scope['path'])}; /docs lists the routes"
    return json_response(ApiError(message, error.status_code).for_openai(), error.status_code)
