"""The commands that look after a store, a module each: status, verify, compact, remove, forget, merge and export.

The other modules are steps of those: `verify_*` of verify, `targets` and `erase` of remove, and `export_target` of
export. Several commands share `aside`, `dates`, `recipes`, `rewrite` and `unnamed`.
"""
