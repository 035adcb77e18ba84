"""Where a command was told to write."""

import os
import posixpath

from ...common.arguments import optional_folder
from ...common.errors import InputError
from ...formats.run_folder import RunFolder


def output_folder(location: str) -> RunFolder:
    """A folder that can be written to, as far as that shows before writing."""
    try:
        optional_folder("the output", location)
    except ValueError as error:
        raise InputError(str(error)) from None
    folder = RunFolder(location)
    if folder.is_local:
        nearest = folder.root
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest):
            raise InputError(f"{nearest}: is a file, not a folder")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest}: cannot be written to")
    return folder


def folder_and_name(location: str) -> tuple[RunFolder, str]:
    """The folder of one output file, and the file's name in it."""
    name = posixpath.basename(location)
    folder = output_folder(location.removesuffix(name) or ".")
    if not name or (folder.is_local and os.path.isdir(folder.path(name))):
        raise InputError(f"{location}: is a folder; give the name of a file")
    # The finished file is renamed into place, which would replace a device or a pipe.
    if folder.is_local and os.path.exists(path := folder.path(name)) and not os.path.isfile(path):
        raise InputError(f"{location}: is not a regular file")
    if folder.exists(name):
        from ...analysis.readers.reader import trace_of  # Imports numpy, which a job may not need.

        if trace_of(folder.address(name)):
            raise InputError(f"{location}: is a trace; give the output another name")
    return folder, name
