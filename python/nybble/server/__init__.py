"""HTTP for `nybble serve`.

A protocol's file turns a body into `Choice`s with the help of `ServedModel`, and words their progress as an `Answer`.
`endpoint` runs every answer in the same way, and `app` has the routes.
"""
