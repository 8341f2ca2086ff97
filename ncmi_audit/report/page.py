def render(audit):
    return ""
