from labctl.studies import study_table


def parse_spec(options, file=None):
    """The spec of the study that the key `study` names, which is `bench` by default."""
    name = options.get("study") or (file or {}).get("study", "bench")
    return study_table.parse_spec(study_table.STUDIES[name], {k: v for k, v in options.items() if k != "study"}, file)
