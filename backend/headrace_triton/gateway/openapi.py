"""Describes the gateway's routes in OpenAPI, from the declarations of their bodies."""

import importlib.metadata
import inspect
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from headrace.api.request import SamplingConfig
from headrace_triton.gateway.bodies import Body
from headrace_triton.gateway.endpoint import ApiRoute

PAGE = """<!doctype html>
<title>Headrace</title>
<link rel="stylesheet" href="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui.css">
<div id="routes">The routes are described in <a href="openapi.json">openapi.json</a>.</div>
<script src="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#routes"})</script>
"""

_REFERENCE = "#/components/schemas/{name}"


def document(routes: Sequence[ApiRoute]) -> dict[str, Any]:
    bodies = list(dict.fromkeys(route.body for route in routes if route.body is not None))
    _, schemas = msgspec.json.schema_components(bodies, ref_template=_REFERENCE)
    for body in bodies:
        schemas[body.__name__]["properties"] |= _undeclared_properties(body)
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path.replace(":path", ""), {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": importlib.metadata.version("headrace")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _undeclared_properties(body: type[Body]) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for option in SamplingConfig.declared():
        if option.name in body.engine_options and option.name not in body.__struct_fields__:
            properties[option.name] = {"description": f"{option.help} It takes {option.kind}."}
    for name in body.without_effect:
        properties[name] = {"description": "It is accepted, and changes no answer."}
    return properties


def _operation(route: ApiRoute) -> dict[str, Any]:
    operation: dict[str, Any] = {
        "summary": (inspect.getdoc(route.handler) or "").partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)", route.path)
        ],
        "responses": {"200": {"description": "The answer."}, "default": {"description": "An error."}},
    }
    if route.needs_key:
        operation["security"] = [{"key": []}]
    if route.body is not None:
        schema = {"$ref": _REFERENCE.format(name=route.body.__name__)}
        media_type = "multipart/form-data" if route.body.is_form else "application/json"
        operation["requestBody"] = {"required": True, "content": {media_type: {"schema": schema}}}
    return operation
