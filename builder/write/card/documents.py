"""The files of a set that are for people and for other programs: the card, the CSVs, the licence and the sheet."""

import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ...errors import DecodeError, abbreviate, warn
from ...format import shards_csv
from ...format.manifest import folder_of
from ...format.versions import Manifests
from ...storage.store import Store
from . import blocks, document, metadata
from .blocks import SHEET
from .document import Card
from .subject import Address, Subject

if TYPE_CHECKING:
    import PIL.Image

CARD = "README.md"
LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt")
NAMES = (CARD, SHEET, *LICENCE_FILES)
SHEET_MARK = ("Software", "pose-shards")  # A text chunk, by which a sheet that we drew differs from an author's.


@dataclass(frozen=True)
class Contribution:
    """What a write brings for people. It is added to what the set has."""

    cards: tuple[Card, ...] = ()
    license: str | None = None  # It wins over the licence of every card.
    files: Mapping[str, bytes] = field(default_factory=dict)  # The author's licence and sheet.
    drawn_sheet: bytes | None = None  # It replaces only a sheet that we drew.
    replaced_configs: tuple[str, ...] = ()  # Those that were taken out of the cards, since ours takes their place.

    def __or__(self, other: "Contribution") -> "Contribution":
        return Contribution(
            self.cards + other.cards,
            other.license or self.license,
            {**self.files, **other.files},
            other.drawn_sheet or self.drawn_sheet,
            self.replaced_configs + other.replaced_configs,
        )


def contribution_of(store: Store, folder: str) -> Contribution:
    """What the authors of the set in `folder` have written, to take along with its poses."""
    files = {}
    for name in (*LICENCE_FILES, SHEET):
        data = store.read(folder + name)
        if data is not None and not (name == SHEET and is_our_sheet(data)):
            files[name] = data
    data = store.read(folder + CARD)
    if not data or not data.strip():
        return Contribution(files=files)
    card = document.loads(data, store.label(folder + CARD))
    authors = metadata.authors_part(card.metadata, Address(store.label(), on_hub=True))
    replaced = tuple(metadata.replaced_configs(card.metadata))
    return Contribution((Card(authors, card.body),), files=files, replaced_configs=replaced)


def warn_of_replaced_configs(names: Sequence[str], label: str) -> None:
    if names:
        warn(f"The config {abbreviate(names)} in the card of {label} is replaced by ours. To keep one, rename it.")


def licence_notes(stored: Contribution, brought: Contribution, label: str) -> list[str]:
    """What to warn of before `brought` is added to a set whose authors have `stored`."""
    notes = [
        f"The file {name} of {label} is replaced by one with other terms."
        for name in LICENCE_FILES
        if name in stored.files and brought.files.get(name, stored.files[name]) != stored.files[name]
    ]
    authors: metadata.Metadata = {}
    for card in (*brought.cards, *stored.cards):
        authors |= card.metadata
    has_terms = authors.get("license_link") or {*stored.files, *brought.files}.intersection(LICENCE_FILES)
    if str(brought.license or authors.get("license")).lower() == "other" and not has_terms:
        notes.append(
            f"The licence of {label} is `other`, and nothing gives its terms. Put them in a file LICENSE beside the "
            "card, or name their address as license_link in the card's metadata."
        )
    return notes


def is_our_sheet(data: bytes) -> bool:
    return "tEXt{}\0{}".format(*SHEET_MARK).encode() in data[:200]


def sheet_bytes(picture: "PIL.Image.Image") -> bytes:
    from PIL.PngImagePlugin import PngInfo

    mark = PngInfo()
    mark.add_text(*SHEET_MARK)
    file = io.BytesIO()
    picture.save(file, "PNG", pnginfo=mark)
    return file.getvalue()


def subject_of(version: Manifests, address: Address, has_sheet: bool = False) -> Subject:
    geometry = version["train"].geometry if version else None
    splits = {split: replace(each, geometry=geometry) for split, each in version.items() if each.shards}
    return Subject(splits, address, has_sheet)


def csv_files(version: Manifests) -> dict[str, bytes]:
    return {
        folder_of(split) + shards_csv.NAME: shards_csv.dumps(map(shards_csv.row_of, manifest.shards))
        for split, manifest in version.items()
    }


def documents_of(
    version: Manifests, store: Store, names: Collection[str], brought: Contribution, address: Address
) -> dict[str, bytes]:
    """The content that the documents of `version` should have, by path. `names` are the files that `store` has."""
    files = dict(brought.files)
    if brought.drawn_sheet and SHEET not in files:
        stored_sheet = store.read(SHEET) if SHEET in names else None
        if stored_sheet is None or is_our_sheet(stored_sheet):
            files[SHEET] = brought.drawn_sheet
    stored_card = store.read(CARD) if CARD in names else None
    card = _card(version, stored_card, brought, address, store.label(), {*names, *files})
    if card is not None:
        files[CARD] = card
    return files | csv_files(version)


def _card(
    version: Manifests,
    stored: bytes | None,
    brought: Contribution,
    address: Address,
    label: str,
    names: Collection[str],
) -> bytes | None:
    """The card of `version`, made from the `stored` one. None means that the stored one is to stay as it is.

    `label` names the set in messages, and `names` are those of the other files beside the card.
    """
    if any(entry.split for entry in version["train"].shards):
        return None  # Our card could not say where these splits are. `datasets` finds them as it did before.
    try:
        card = document.loads(stored, f"{label}/{CARD}") if stored and stored.strip() else None
    except DecodeError as error:
        if address.on_hub and (brought.cards or brought.license):
            raise
        warn(f"{error} Until then, the card is left as it is, and does not list new shards.")
        return None
    if card:
        # Where other people's tars were only indexed, their card goes on saying which tar is in which split.
        only_adopted = not any(manifest.poses_per_shard for manifest in version.values())
        if only_adopted and not brought.cards and metadata.has_only_authors_configs(card.metadata):
            return None
        warn_of_replaced_configs(metadata.replaced_configs(card.metadata), label)
        card = Card(metadata.authors_part(card.metadata, address), card.body)
    subject = subject_of(version, address, SHEET in names)
    cards = [*([card] if card else []), *brought.cards] or [document.template()]
    card = _combined(cards, subject, brought.license, label, names)
    return Card(metadata.completed(card.metadata, subject), card.body).dumps()


def _combined(cards: list[Card], subject: Subject, license: str | None, label: str, names: Collection[str]) -> Card:
    """The first card with what the others add, and with our blocks filled."""
    chosen = {"license": license.lower()} if license else {}
    combined, *others = (Card(card.metadata | chosen, card.body) for card in cards)
    # The blocks of all cards get the same texts first, so that only the authors' own paragraphs differ.
    texts = blocks.blocks(subject, combined.metadata) if subject.splits else {}
    for other in others:
        combined = document.merged(combined, other, texts, label)
    authors = _with_licence_terms(combined.metadata, names)
    if not subject.splits:
        return Card(authors, combined.body)
    return Card(authors, document.filled(combined.body, blocks.blocks(subject, authors)))


def _with_licence_terms(authors: metadata.Metadata, names: Collection[str]) -> metadata.Metadata:
    """For the licence `other`, the Hub wants a name for it and a link to its terms."""
    files = [name for name in LICENCE_FILES if name in names]
    if authors.get("license") != "other" or not files:
        return authors
    return authors | {
        "license_name": authors.get("license_name", "custom"),
        "license_link": authors.get("license_link", files[0]),
    }
