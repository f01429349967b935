"""Read the comments that describe settings, and attach them to YAML text."""

import ast
import inspect
import io
import re
import textwrap
import tokenize

from vrdzoo.cli.groups import get_group_settings_class

COMMENT_COLUMN = 34
_YAML_LINE_WITH_COMMENT = re.compile(r"^ *(\w+):.*?  # (.*)$", re.MULTILINE)
_YAML_KEY = re.compile(r"( *)(\w+):(?: |$)")


def read_yaml_comments(yaml_text: str) -> dict[str, str]:
    """Return the trailing comment of each `key: value` line, by key."""
    return dict(_YAML_LINE_WITH_COMMENT.findall(yaml_text))


def read_group_comments(group: str, name: str) -> dict[str, str]:
    """Return the comment of each setting of `group=name`. A subclass's comment replaces its parent's."""
    comments = {"root": "the dataset's directory"}
    for settings_class in reversed(get_group_settings_class(group, name).__mro__):
        comments |= _read_field_comments(settings_class)
    return comments | {"name": f"selected with {group}=NAME"}


def annotate_yaml(yaml_text: str, comments: dict[str, str]) -> str:
    """Append to each line of `yaml_text` the entry of `comments` for its dotted key, if there is one."""
    lines = []
    key_path: list[str] = []
    for line in yaml_text.splitlines():
        if key_match := _YAML_KEY.match(line):
            depth = len(key_match[1]) // 2
            key_path[depth:] = [key_match[2]]
            if comment := comments.get(".".join(key_path)):
                line = f"{line:<{COMMENT_COLUMN}}  # {comment}"
        lines.append(line)
    return "\n".join(lines) + "\n"


def _read_field_comments(settings_class: type) -> dict[str, str]:
    """Return the comment beside each field of the class, or else the comment lines directly above it."""
    try:
        source = textwrap.dedent(inspect.getsource(settings_class))
        class_node = ast.parse(source).body[0]
    except (OSError, TypeError, SyntaxError):  # a built-in class, or one without usable source
        return {}
    trailing_comments: dict[int, str] = {}
    full_line_comments: dict[int, str] = {}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            is_full_line = token.line.lstrip().startswith("#")
            comments_by_line = full_line_comments if is_full_line else trailing_comments
            comments_by_line[token.start[0]] = token.string.lstrip("#: ")

    comments = {}
    for node in ast.iter_child_nodes(class_node):
        if not (isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)):
            continue
        line_numbers = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        comment_lines = [trailing_comments[number] for number in line_numbers if number in trailing_comments]
        if not comment_lines:
            line_number = node.lineno - 1
            while line_number in full_line_comments:
                comment_lines.insert(0, full_line_comments[line_number])
                line_number -= 1
        if comment_lines:
            comments[node.target.id] = " ".join(comment_lines)
    return comments
