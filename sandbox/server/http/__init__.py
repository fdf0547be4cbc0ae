"""Plain HTTP and JSON, for any language: named sessions under /v1, described by /openapi.json."""
