"""The options that studies share. A command's options, its spec file and the CRD all come from these definitions."""
