"""Finding which fields of a table hold pictures, by their names or by a sample of their values."""

from pipeline.inputs.archives.columns import Field, candidate_fields
from pipeline.inputs.archives.damage import PARSER_ERRORS, refusal_for
from pipeline.inputs.archives.tables import RowGroup, Table
from pipeline.items import Refusal

SAMPLE_VALUES = 1000  # a field is taken to hold no pictures if none of this many values is one


class PictureSearch:
    """One search through a table. After `run`, `damage` tells of any damage that may have hidden a field."""

    def __init__(self, table: Table) -> None:
        self.damage: Refusal | None = None
        self._table = table
        self._candidates = candidate_fields(table.schema)
        self._found = {field for field in self._candidates if field.is_named_as_pictures}
        # For each field that is still undecided, how many more of its values to look at.
        self._values_left = {field: SAMPLE_VALUES for field in self._candidates if field not in self._found}

    def run(self) -> list[Field]:
        """The fields that hold pictures. The likeliest to be a row's main picture comes first."""
        if self._values_left:
            self._sample_table()
        found = [field for field in self._candidates if field in self._found]
        return sorted(found, key=lambda field: (not field.is_named_as_pictures, field.is_text, len(field.steps)))

    def _sample_table(self) -> None:
        try:
            for group in self._table.row_groups():
                for field in list(self._values_left):
                    self._sample_field(field, group)
                if not self._values_left:
                    return
        except PARSER_ERRORS as error:
            self._record_damage(error)

    def _sample_field(self, field: Field, group: RowGroup) -> None:
        try:
            for batch in group.read([field.column]):
                values = field.all_values(batch)
                if values.null_count == len(values):
                    continue
                for value in values:
                    if not value.is_valid:
                        continue
                    if field.is_picture(value):
                        self._found.add(field)
                    self._values_left[field] -= 1
                    if field in self._found or self._values_left[field] == 0:
                        del self._values_left[field]
                        return
        except PARSER_ERRORS as error:
            self._record_damage(error)

    def _record_damage(self, error: Exception) -> None:
        self.damage = refusal_for(error)
        if self.damage.retry:  # the fields, and so the names of rows, must not depend on a transient fault
            raise self.damage
