"""The Python edge of arc-train. The command is `arc-train`; its logic is Rust."""
