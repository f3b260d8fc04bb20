"""Small tools that every layer may use. They know nothing of models or requests' tokens.

`errors` has the exceptions that reach the user. `Options` and the types of `option_types` declare and validate options.
`Tenant` says what a caller's share of a limit is.
"""
