import psutil


def helpers_of(pid):
    """The helper processes of this rank. They are not its children."""
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if "helper_process" in (words := " ".join(each.info["cmdline"] or ()))
        and words.endswith(f", {pid}]]")
    ]
