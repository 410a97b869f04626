"""What an app gets: the manifest, the bundle and the AAR."""
