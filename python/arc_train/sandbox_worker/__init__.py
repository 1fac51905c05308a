"""The Python half of the sandbox: a warm parent that forks one confined child for each session.

`sandbox/src/embedded_python.rs` embeds these files and runs them, under another package name, in a
Python that may not have `arc_train` installed. They therefore use relative imports, and only of
files that are embedded too.

Rust decides what is allowed, and hands over finished Landlock and seccomp rules. A child applies
the rules before it reads any request. From then on the child is not trusted: the code that it runs
can replace any part of this package, and Rust treats its replies accordingly.
"""
