"""RelationModel, and the layers that several networks share."""
