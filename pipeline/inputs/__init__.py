"""From what `--images` names to each file's bytes: folders, lists, archives and object stores."""
