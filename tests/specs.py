from labctl import studies


def parse_spec(options, file=None):
    """The spec of the study that the key `study` names, which is `bench` by default."""
    name = options.get("study") or (file or {}).get("study", "bench")
    return studies.parse_spec(studies.STUDIES[name], {k: v for k, v in options.items() if k != "study"}, file)
