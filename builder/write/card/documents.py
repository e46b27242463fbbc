"""The files of a set that are for people and for other programs: the card, the CSVs, the licence and the sheet."""

import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ...errors import warn
from ...format import shards_csv
from ...format.manifest import folder_of
from ...format.versions import Manifests
from ...storage.address import Address
from ...storage.store import Store
from . import blocks, document, metadata
from .blocks import SHEET
from .document import Card
from .metadata import LOCAL_FOLDER, Subject

if TYPE_CHECKING:
    import PIL.Image

CARD = "README.md"
LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt")
LICENCE_KEYS = ("license", "license_name", "license_link", *LICENCE_FILES)
NO_SHEET = b""
NAMES = (CARD, SHEET, *LICENCE_FILES)
SHEET_MARK = ("Software", "pose-shards")  # A text chunk, by which a sheet that we drew differs from an author's.


@dataclass(frozen=True)
class Contribution:
    """What a write brings for people. It is added to what the set has."""

    cards: tuple[Card, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)  # It wins over that of every card.
    files: Mapping[str, bytes] = field(default_factory=dict)  # The author's licence and sheet.
    drawn_sheet: bytes | None = None  # It replaces only a sheet that we drew. `NO_SHEET` deletes that.
    sent_before: frozenset[int] = frozenset()  # The digests of paragraphs that an earlier write has brought.

    @classmethod
    def of_licence(cls, license: str | None) -> "Contribution":
        return cls(metadata={"license": license.lower()} if license else {})

    def __or__(self, other: "Contribution") -> "Contribution":
        return Contribution(
            self.cards + tuple(card for card in other.cards if card not in self.cards),
            {**self.metadata, **other.metadata},
            {**self.files, **other.files},
            self.drawn_sheet if other.drawn_sheet is None else other.drawn_sheet,
            self.sent_before | other.sent_before,
        )

    def card_metadata(self) -> dict[str, Any]:
        """Return the metadata of all cards, where the first that has a key wins."""
        merged: dict[str, Any] = {}
        for card in reversed(self.cards):
            merged |= card.metadata
        return merged | dict(self.metadata)

    def values(self) -> dict[str, Any]:
        """Return each key of the cards' metadata with its value, and each file with its bytes."""
        return self.card_metadata() | dict(self.files)

    def with_values(self, values: Mapping[str, Any], sent_before: frozenset[int]) -> "Contribution":
        """Return the same prose with only these of the `values`, which then win over those that the set has."""
        files = {name: data for name, data in values.items() if name in self.files}
        chosen = {key: value for key, value in values.items() if key not in files}
        cards = tuple(Card({}, card.body) for card in self.cards)
        return Contribution(cards, chosen | dict(self.metadata), files, self.drawn_sheet, sent_before)


def contribution_of(store: Store, folder: str) -> Contribution:
    """Return what the authors of the set in `folder` have written, to take along with its poses."""
    files = {}
    for name in (*LICENCE_FILES, SHEET):
        data = store.read(folder + name)
        if data is not None and not (name == SHEET and is_our_sheet(data)):
            files[name] = data
    if "LICENSE.txt" in files and "LICENSE" not in files:
        files["LICENSE"] = files.pop("LICENSE.txt")  # The Hub's cards can link to no other name.
    card = stored_card(store, folder)
    if card is None:
        return Contribution(files=files)
    authors = metadata.authors_part(card.metadata, Address("hub", store.label()))
    if authors.get("license_link") == "LICENSE.txt":
        authors["license_link"] = "LICENSE"
    return Contribution((Card(authors, card.body),), files=files)


def stored_card(store: Store, folder: str = "") -> Card | None:
    data = store.read(folder + CARD)
    return document.loads(data, store.label(folder + CARD)) if data and data.strip() else None


def warn_of_missing_terms(both: Contribution, label: str) -> None:
    values = both.values()
    has_terms = values.get("license_link") or values.keys() & set(LICENCE_FILES)
    if str(values.get("license")).lower() == "other" and not has_terms:
        warn(
            f"The licence of {label} is `other`, and nothing gives its terms. Put them in a file LICENSE beside the "
            "card, or name their address as license_link in the card's metadata."
        )


def is_our_sheet(data: bytes) -> bool:
    return "tEXt{}\0{}".format(*SHEET_MARK).encode() in data[:200]


def sheet_bytes(image: "PIL.Image.Image") -> bytes:
    from PIL.PngImagePlugin import PngInfo

    mark = PngInfo()
    mark.add_text(*SHEET_MARK)
    file = io.BytesIO()
    image.save(file, "PNG", pnginfo=mark)
    return file.getvalue()


def subject_of(
    version: Manifests, address: Address, has_sheet: bool = False, tars: Collection[str] | None = None
) -> Subject:
    geometry = version["train"].geometry if version else None
    splits = {split: replace(each, geometry=geometry) for split, each in version.items() if each.shards}
    return Subject(splits, address, has_sheet, tars)


def csv_files(version: Manifests) -> dict[str, bytes]:
    return {
        folder_of(split) + shards_csv.NAME: shards_csv.dumps(map(shards_csv.row_of, manifest.shards))
        for split, manifest in version.items()
    }


def documents_of(
    version: Manifests,
    store: Store,
    names: Collection[str],
    brought: Contribution,
    address: Address = LOCAL_FOLDER,
    tars: Collection[str] | None = None,
) -> dict[str, bytes | None]:
    """Return the content that the documents of `version` should have, by path. None stands for a file to delete.

    `names` are the files that `store` has, and `tars` the paths of all tars that readers will see there.
    """
    files: dict[str, bytes | None] = dict(brought.files)
    if brought.drawn_sheet is not None and SHEET not in files:
        stored_sheet = store.read(SHEET) if SHEET in names else None
        if stored_sheet and is_our_sheet(stored_sheet):
            files[SHEET] = brought.drawn_sheet or None
        elif not stored_sheet and brought.drawn_sheet:
            files[SHEET] = brought.drawn_sheet
    beside = {name for name in (*names, *files) if files.get(name, b"") is not None}
    subject = subject_of(version, address, SHEET in beside, tars)
    card = _card(version, stored_card(store) if CARD in names else None, brought, subject, beside)
    if card is not None:
        files[CARD] = card
    return files | csv_files(version)


def _card(
    version: Manifests, stored: Card | None, brought: Contribution, subject: Subject, names: Collection[str]
) -> bytes | None:
    """Return the card of `version`, or None if the `stored` one is to stay. `names` are the files beside it."""
    if any(entry.split for entry in version["train"].shards):
        return None  # Our card could not say where these splits are. `datasets` finds them as it did before.
    cards = list(brought.cards)
    if stored:
        # Where other people's tars were only indexed, their card goes on saying which tar is in which split.
        only_adopted = not any(manifest.poses_per_shard for manifest in version.values())
        if only_adopted and not brought.cards and metadata.has_only_authors_configs(stored.metadata):
            return None
        cards.insert(0, Card(metadata.authors_part(stored.metadata, subject.address), stored.body))
    card = _combined(cards or [document.template()], subject, brought, names)
    return Card(metadata.completed(card.metadata, subject), card.body).dumps()


def _combined(cards: list[Card], subject: Subject, brought: Contribution, names: Collection[str]) -> Card:
    """Return the first card with what the others add, and with our blocks filled."""
    combined, *others = cards
    # The blocks of all cards get the same texts first, so that only the authors' own paragraphs differ.
    texts = blocks.blocks(subject, combined.metadata) if subject.splits else {}
    for other in others:
        combined = document.merged(combined, other, texts, brought.sent_before)
    authors = with_licence_terms(combined.metadata | dict(brought.metadata), names)
    if not subject.splits:
        return Card(authors, combined.body)
    return Card(authors, document.filled(combined.body, blocks.blocks(subject, authors)))


def with_licence_terms(authors: metadata.Metadata, names: Collection[str]) -> metadata.Metadata:
    """For the licence `other`, the Hub wants a name for it, and a link that is LICENSE, LICENSE.md or a URL."""
    files = [name for name in ("LICENSE", "LICENSE.md") if name in names]
    if authors.get("license") != "other" or not files:
        return authors
    link = authors.get("license_link")
    return authors | {
        "license_name": authors.get("license_name", "custom"),
        "license_link": files[0] if link in (None, "LICENSE.txt") else link,
    }
