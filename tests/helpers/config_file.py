"""Writes the settings that a user would: the product's own, and the host's permission rules."""


def configure(user, text):
    """Writes the product's config.toml."""
    user.data.mkdir(exist_ok=True)
    (user.data / "config.toml").write_text(text)


def rules(user, name=".claude/settings.json", **permissions):
    """Writes Claude Code's permission rules, such as `deny=["Bash(touch *)"]`."""
    user.write(name, {"permissions": permissions})
