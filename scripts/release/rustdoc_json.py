"""Turns rustdoc's JSON into one line for each thing that a user's code can rely on.

Items go by their public paths, so files may move. What an addition would break is on one line: the
variants of an exhaustive enum, the fields of a struct that users can build, the required items of a
trait that they can implement. Everything else has a line of its own, so that additions pass.
An alias that fills in a struct's parameters is listed as a struct too, with what applies to it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

Json = Any

FORMAT_VERSION = 57
AUTO_TRAITS = {"Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"}
# No stable code can call these.
IGNORED_TRAITS = {"Drop", "StructuralPartialEq", "TrivialClone"}
PRIVATE = "{private}"


def variant_of(value: Json) -> tuple[str, Json]:
    """The name and the content of one of rustdoc's enums."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def listed(opening: str, parts: Iterable[str], closing: str = "") -> str:
    text = ", ".join(parts)
    return f"{opening}{text}{closing}" if text else ""


class Crate:
    def __init__(self, doc: Json, released_paths: set[str]) -> None:
        self.doc = doc
        self.foreign_crates: set[str] = set()
        self.self_type = "Self"
        # While an alias is listed as a struct: the parameters that it fills in, and each such alias.
        self.filled_in: dict[str, Json] = {}
        self.aliases: dict[str, str] = {}
        self.paths: dict[int, list[str]] = {}
        self.foreign_exports: list[tuple[str, int]] = []
        self.visit(doc["root"], "xskit")
        # A new re-export must not rename an item in the lines that mention it.
        for paths in self.paths.values():
            paths.sort(key=lambda path: (path not in released_paths, path.count(":"), path))

    def item(self, id: int) -> Json:
        return self.doc["index"][str(id)]

    def visit(self, id: int, path: str) -> None:
        if str(id) not in self.doc["index"] or self.item(id)["crate_id"] != 0:
            self.foreign_exports.append((path, id))
            return
        self.paths.setdefault(id, []).append(path)
        if "module" in self.item(id)["inner"]:
            self.visit_children(id, path)

    def visit_children(self, module: int, path: str) -> None:
        for child in map(self.item, self.item(module)["inner"]["module"]["items"]):
            use = child["inner"].get("use")
            if use is None:
                self.visit(child["id"], f"{path}::{child['name']}")
            elif use["is_glob"]:
                self.visit_children(use["id"], path)
            else:
                self.visit(use["id"], f"{path}::{use['name']}")

    # Types and bounds

    def name(self, id: int) -> str:
        if id in self.paths:
            return self.paths[id][0]
        summary = self.doc["paths"].get(str(id))
        if summary is None or summary["crate_id"] == 0:
            return PRIVATE
        # Other crates move their items between private modules too.
        crate, *modules, name = summary["path"]
        if crate in ("std", "core", "alloc"):
            return "::".join(["std", *modules[:1], name])
        self.foreign_crates.add(crate)
        return f"{crate}::{name}"

    def path(self, path: Json) -> str:
        text = self.name(path["id"]) + self.arguments(path["args"])
        return self.aliases.get(text, text)

    def arguments(self, arguments: Json) -> str:
        if arguments is None:
            return ""
        kind, inner = variant_of(arguments)
        if kind == "parenthesized":
            return self.call(inner["inputs"], inner["output"])
        parts = [self.term(argument) for argument in inner["args"]]
        for constraint in inner["constraints"]:
            kind, value = variant_of(constraint["binding"])
            text = f" = {self.term(value)}" if kind == "equality" else f": {self.bounds(value)}"
            parts.append(constraint["name"] + text)
        return listed("<", parts, ">")

    def term(self, term: Json) -> str:
        kind, inner = variant_of(term)
        if kind == "type":
            return self.type(inner)
        return str(inner if kind == "lifetime" else inner["expr"])

    def call(self, inputs: list[Json], output: Json) -> str:
        result = f" -> {self.type(output)}" if output else ""
        return f"({', '.join(map(self.type, inputs))}){result}"

    def signature(self, signature: Json) -> str:
        return self.call([type for _, type in signature["inputs"]], signature["output"])

    def type(self, type: Json) -> str:
        match variant_of(type):
            case "resolved_path", path:
                return self.path(path)
            case "generic", "Self":
                return self.self_type
            case "generic", name if name in self.filled_in:
                return self.type(self.filled_in[name])
            case "generic" | "primitive", name:
                return str(name)
            case "tuple", types:
                return f"({', '.join(map(self.type, types))}{',' * (len(types) == 1)})"
            case "slice", element:
                return f"[{self.type(element)}]"
            case "array", array:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case "borrowed_ref", to:
                lifetime = f"{to['lifetime']} " if to["lifetime"] else ""
                return f"&{lifetime}{'mut ' * to['is_mutable']}{self.type(to['type'])}"
            case "raw_pointer", to:
                return f"*{'mut' if to['is_mutable'] else 'const'} {self.type(to['type'])}"
            case "impl_trait", bounds:
                return f"impl {self.bounds(bounds)}"
            case "dyn_trait", dyn:
                traits = sorted(self.path(each["trait"]) for each in dyn["traits"])
                return f"dyn {' + '.join(filter(None, [*traits, dyn['lifetime']]))}"
            case "function_pointer", pointer:
                return f"{'unsafe ' * pointer['header']['is_unsafe']}fn{self.signature(pointer['sig'])}"
            case "qualified_path", path:
                return f"<{self.type(path['self_type'])}>::{path['name']}{self.arguments(path['args'])}"
        raise ValueError(f"a kind of type that this script does not know: {type}")

    def bound(self, bound: Json) -> str:
        kind, inner = variant_of(bound)
        if kind == "trait_bound":
            return "?" * (inner["modifier"] == "maybe") + self.path(inner["trait"])
        if kind == "use":
            return f"use<{', '.join(variant_of(each)[1] for each in inner)}>"
        return str(inner)

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(sorted(set(map(self.bound, bounds))))

    def generics(self, generics: Json) -> tuple[str, str]:
        """The parameters, and a where clause with all bounds, wherever they were written."""
        parameters, clauses = [], set()
        for parameter in generics["params"]:
            name, (kind, inner) = parameter["name"], variant_of(parameter["kind"])
            if kind == "lifetime":
                clauses |= {f"{name}: {other}" for other in inner["outlives"]}
            elif kind == "const":
                name = f"const {name}: {self.type(inner['type'])}"
            elif inner["is_synthetic"] or name in self.filled_in:
                continue
            else:
                clauses |= {f"{name}: {self.bound(bound)}" for bound in inner["bounds"]}
                name += f" = {self.type(inner['default'])}" if inner["default"] else ""
            parameters.append(name)
        for kind, inner in map(variant_of, generics["where_predicates"]):
            if kind == "lifetime_predicate":
                clauses |= {f"{inner['lifetime']}: {other}" for other in inner["outlives"]}
            elif inner["type"].get("generic") not in self.filled_in:
                clauses |= {f"{self.type(inner['type'])}: {self.bound(b)}" for b in inner["bounds"]}
        return listed("<", parameters, ">"), listed(" where ", sorted(clauses))

    # Items

    def lines(self) -> Iterator[str]:
        for path, id in self.foreign_exports:
            yield f"{path} = {self.name(id)}"
        for id, (path, *others) in self.paths.items():
            yield from (f"{other} = {path}" for other in others)
            yield from self.describe(self.item(id), path)
        for item in self.doc["index"].values():
            if item["crate_id"] == 0 and "impl" in item["inner"]:
                yield from self.implementation(item["inner"]["impl"])
        yield from self.aliased_structs()

    def aliased_structs(self) -> Iterator[str]:
        targets = {}
        for id, (path, *_) in self.paths.items():
            alias = self.item(id)["inner"].get("type_alias")
            target = alias and not alias["generics"]["params"] and alias["type"].get("resolved_path")
            if target and target["id"] in self.paths and "struct" in self.item(target["id"])["inner"]:
                targets[path] = target
        self.aliases = {self.path(target): path for path, target in targets.items()}
        for path, target in targets.items():
            yield f"{path}: struct"
            for id in self.item(target["id"])["inner"]["struct"]["impls"]:
                impl = self.item(id)["inner"]["impl"]
                if not impl["blanket_impl"] and self.fill_in(impl, target):
                    yield from self.implementation(impl)
                self.filled_in = {}
        self.aliases = {}

    def fill_in(self, impl: Json, target: Json) -> bool:
        """Gives the parameters of `impl` the arguments of `target`, and says whether it then applies."""
        own = impl["for"].get("resolved_path", {})
        if own.get("id") != target["id"] or not own["args"] or not target["args"]:
            return False
        both = (each["args"]["angle_bracketed"]["args"] for each in (own, target))
        for parameter, argument in zip(*both):
            if name := parameter.get("type", {}).get("generic"):
                self.filled_in[name] = argument["type"]
            elif self.term(parameter) != self.term(argument):
                return False
        generics = impl["generics"]
        clauses = [(each["name"], each["kind"].get("type", {})) for each in generics["params"]]
        for _, inner in map(variant_of, generics["where_predicates"]):
            clauses.append((inner.get("type", {}).get("generic"), inner))
        return all(
            self.implements(self.filled_in[name], bound)
            for name, clause in clauses
            if name in self.filled_in
            for bound in clause["bounds"]
        )

    def implements(self, type: Json, bound: Json) -> bool:
        """Whether `type` is a struct of this crate that has the trait with no condition."""
        id = type.get("resolved_path", {}).get("id")
        ids = self.item(id)["inner"].get("struct", {}).get("impls", []) if id in self.paths else []
        return any(
            impl["trait"]
            and self.path(impl["trait"]) == self.bound(bound)
            and not (impl["is_negative"] or impl["generics"]["where_predicates"])
            for impl in (self.item(each)["inner"]["impl"] for each in ids)
        )

    def describe(self, item: Json, path: str) -> Iterator[str]:
        kind, inner = variant_of(item["inner"])
        parameters, where = "", ""
        if isinstance(inner, dict) and "generics" in inner:
            parameters, where = self.generics(inner["generics"])
        for attribute, value in map(variant_of, item["attrs"]):
            if attribute == "repr":
                yield f"{path} has repr {' '.join(str(each) for each in value.values() if each)}"
        match kind:
            case "module":
                yield f"{path}: mod"
            case "macro":
                yield f"{path}: {''.join(inner.split())}"
            case "function":
                header, inputs = inner["header"], inner["sig"]["inputs"]
                keywords = "async " * header["is_async"] + "unsafe " * header["is_unsafe"]
                keywords += "method" if inputs and inputs[0][0] == "self" else "fn"
                yield f"{path}: {keywords}{parameters}{self.signature(inner['sig'])}{where}"
                if header["is_const"]:
                    yield f"{path} is const"
            case "constant" | "assoc_const" | "static":
                yield f"{path}: {kind} {self.type(inner['type'])}"
            case "type_alias" | "assoc_type":
                value = f" = {self.type(inner['type'])}" if inner["type"] else ""
                bounds = listed(": ", map(self.bound, inner.get("bounds", [])))
                yield f"{path}: type{parameters}{bounds}{value}{where}"
            case "struct":
                yield f"{path}: struct{parameters}{where}"
                yield from self.fields(item, path)
            case "enum":
                yield f"{path}: enum{parameters}{where}"
                yield from self.variants(item, path)
            case "trait":
                bounds = listed(": ", sorted(set(map(self.bound, inner["bounds"])) - {PRIVATE}))
                yield f"{path}: {'unsafe ' * inner['is_unsafe']}trait{parameters}{bounds}{where}"
                yield from self.trait_items(inner, path)
            case _:
                raise ValueError(f"{path} is a kind of item that this script does not know: {kind}")

    def fields(self, item: Json, path: str) -> Iterator[str]:
        shape, inner = variant_of(variant_of(item["inner"])[1]["kind"])
        if isinstance(inner, dict):
            shape, ids, some_private = "braces", inner["fields"], inner["has_stripped_fields"]
        else:
            shape, ids = "tuple" if shape == "tuple" else "unit", inner or []
            some_private = None in ids
        fields = [self.item(id) for id in ids if id is not None]
        for field in fields:
            yield f"{path}.{field['name']}: {self.type(field['inner']['struct_field'])}"
        if not some_private and "non_exhaustive" not in item["attrs"]:
            yield f"{path} is exhaustive: {shape}{listed(' ', sorted(f['name'] for f in fields))}"

    def variants(self, item: Json, path: str) -> Iterator[str]:
        inner = item["inner"]["enum"]
        variants = [self.item(id) for id in inner["variants"]]
        can_be_cast = all(each["inner"]["variant"]["kind"] == "plain" for each in variants)
        value = -1
        for variant in variants:
            given = variant["inner"]["variant"]["discriminant"]
            value = int(given["value"]) if given else value + 1
            yield f"{path}::{variant['name']}: variant" + f" = {value}" * can_be_cast
            yield from self.fields(variant, f"{path}::{variant['name']}")
        if not inner["has_stripped_variants"] and "non_exhaustive" not in item["attrs"]:
            yield f"{path} is exhaustive: {', '.join(sorted(each['name'] for each in variants))}"

    def is_sealed(self, trait: Json) -> bool:
        ids = [
            each["trait_bound"]["trait"]["id"] for each in trait["bounds"] if "trait_bound" in each
        ]
        return any(
            self.is_sealed(self.item(id)["inner"]["trait"])
            if id in self.paths
            else self.name(id) == PRIVATE
            for id in ids
        )

    def trait_items(self, trait: Json, path: str) -> Iterator[str]:
        required = []
        for member in map(self.item, trait["items"]):
            yield from self.describe(member, f"{path}::{member['name']}")
            kind, inner = variant_of(member["inner"])
            if not inner[
                {"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]
            ]:
                required.append(member["name"])
        if trait["is_dyn_compatible"]:
            yield f"{path} is dyn compatible"
        if not self.is_sealed(trait):
            yield f"{path} is implemented with: {', '.join(sorted(required))}"

    def implementation(self, impl: Json) -> list[str]:
        if impl["blanket_impl"] or impl["is_negative"]:
            return []
        target, trait = self.type(impl["for"]), impl["trait"] and self.path(impl["trait"])
        if PRIVATE in f"{target}{trait}":
            return []
        _, where = self.generics(impl["generics"])
        members = [self.item(id) for id in impl["items"]]
        lines = []
        if trait:
            name = trait.rpartition("::")[2]
            if name in IGNORED_TRAITS or (impl["is_synthetic"] and name not in AUTO_TRAITS):
                return []
            lines.append(f"{target}: impl {trait}{where}")
            # The trait fixes the rest.
            members = [member for member in members if "assoc_type" in member["inner"]]
        self.self_type, owner = target, f"<{target} as {trait}>" if trait else target
        for member in members:
            described = self.describe(member, f"{owner}::{member['name']}")
            lines += [line + (f" (impl{where})" if where else "") for line in described]
        self.self_type = "Self"
        return lines
