"""vLLM's error answers."""

import json

KINDS = {400: "BadRequestError", 404: "NotFoundError"}


class Refusal(Exception):
    def __init__(self, code, message, status=None):
        super().__init__(message)
        kind = KINDS.get(code, "InternalServerError")
        self.status = status or code
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


def read_json(exchange, *required):
    try:
        body = json.loads(exchange.body)
    except ValueError:
        raise Refusal(400, "JSON decode error") from None
    if "application/json" not in exchange.headers.get("content-type", "application/json"):
        raise Refusal(400, "Unsupported Media Type: Only 'application/json' is allowed")
    if not isinstance(body, dict) or not all(name in body for name in required):
        raise Refusal(400, f"Field required: {', '.join(required)}")
    return body
