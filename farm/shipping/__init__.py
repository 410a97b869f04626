"""What an app gets: libraries that have run, with their manifest, bundle and AAR."""
